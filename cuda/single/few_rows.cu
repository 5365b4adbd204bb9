// One Linear as a launch of its own, made of decode's blocks. A CTA takes two tiles and up to 32
// rows, and warp w has blocks w, w + 8 and so on. There is no op before it to hide behind, so in
// place of a loader each warp asks at once for as much as its share of shared memory holds.
//
// A norm's gain goes into the weights, so that the rows are multiplied as they are, and can neither
// overflow nor lose bits.
#include <algorithm>

#include "cuda/decode/blocks.cuh"
#include "cuda/decode/shared_layout.h"
#include "cuda/pass/launch.cuh"
#include "cuda/prefill/staged_weights.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/single/kernels.h"
#include "cuda/single/linear_arguments.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kTiles = 2;
constexpr int kPairs = kTiles * kTilePairs;
constexpr int kMostStages = 8;

// A stage holds a round: [tile][warp] blocks of weights, then [warp] lines of the rows and the
// gain.
WARPFUSE_HOST_DEVICE int staged_block_bytes(const TileLayout& layout) {
  return layout.block_bytes + round_up<int>(layout.scale_bytes, kLineBytes);
}

WARPFUSE_HOST_DEVICE int stage_bytes(const TileLayout& layout, int rows) {
  return kWorkerWarps * (kTiles * staged_block_bytes(layout) + (rows + 1) * kLineBytes);
}

// Takes the stages' place in the end.
template <int kRows>
struct WarpSums {
  float2 products[kWorkerWarps][kRows][kPairs + 2];  // padded across banks
  float squares[kWorkerWarps][kRows];
};

template <class T, int kRows>
class FewRows {
 public:
  __device__ __forceinline__ FewRows(const LinearArguments& call, int stages, std::byte* shared)
      : call_(call), matrix_(call.matrix.packed), stages_(stages), shared_(shared) {}

  __device__ __forceinline__ void run() {
    const int output = first_tile_ * kBlockRows + threadIdx.x % kPairs * 2;
    const float2 bias{element_or(call_.bias, output, 0), element_or(call_.bias, output + 1, 0)};
    with_block_type<T>(matrix_.layout, [&]<class Block>() { accumulate<Block>(); });
    __syncthreads();
    publish();
    __syncthreads();
    for (int row = threadIdx.x / kPairs; row < rows_; row += kWorkerThreads / kPairs) {
      const auto [first, second] = add_warps<kWorkerWarps>(
          [&](int warp) { return warp_sums().products[warp][row][threadIdx.x % kPairs]; });
      float squares = 0;
#pragma unroll
      for (const auto& of_warp : warp_sums().squares) squares += of_warp[row];
      call_.finish<T>(first_row_ + row, output, first, squares, bias.x);
      call_.finish<T>(first_row_ + row, output + 1, second, squares, bias.y);
    }
  }

 private:
  static constexpr int kBands = kRows / kBandRows;

  __device__ __forceinline__ WarpSums<kRows>& warp_sums() const {
    return *reinterpret_cast<WarpSums<kRows>*>(shared_);
  }

  // Without the warp's offset.
  __device__ __forceinline__ uint32_t weights(int stage, int tile) const {
    return ptx::shared_address(shared_) + stage * stage_bytes(matrix_.layout, kRows) +
           tile * kWorkerWarps * block_bytes_;
  }

  // Line kRows is the gain.
  __device__ __forceinline__ uint32_t line(int stage, int row, int column) const {
    return weights(stage, kTiles) + warp_index() * (kRows + 1) * kLineBytes +
           2 * index_in_block(row, column);
  }

  // Each round's turn asks for the one that is `stages_` ahead, so the first turns only ask.
  template <class Block>
  __device__ __forceinline__ void accumulate() {
    int stage = 0;
#pragma unroll 1
    for (int block = warp_index() - stages_ * kWorkerWarps; block < matrix_.blocks;
         block += kWorkerWarps) {
      if (block >= 0) multiply<Block>(stage);
      if (const int ahead = block + stages_ * kWorkerWarps; ahead < matrix_.blocks)
        request<Block>(stage, ahead);
      ptx::commit_copies();
      if (++stage == stages_) stage = 0;
    }
#pragma unroll
    for (int i = 0; i < kBands * kTiles; ++i) sums_[i / kTiles][i % kTiles] *= Block::kSumsFactor;
  }

  template <class Block>
  __device__ __forceinline__ void request(int stage, int block) const {
    using Weights = StagedWeights<T, Block::kFormat>;
#pragma unroll
    for (int start = 0; start < kBlockBytes / rounds_per_slot(Block::kFormat) + kLineBytes;
         start += 32 * 16) {
      const int at = start + lane_index() * 16;
      if (at >= kBlockBytes || !Weights::has_byte(matrix_.layout, at)) continue;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        ptx::copy_16(weights(stage, tile) + warp_index() * block_bytes_ + at,
                     matrix_.tile(first_tile_ + tile) + Weights::source(matrix_.layout, block, at));
      }
    }
    request_lines<kRows>(line(stage, 0, 0), call_.x, first_row_, rows_, block);
    if (call_.has_norm()) request_lines<1>(line(stage, kRows, 0), call_.norm.gain, 0, 1, block);
  }

  // Columns past the end become zeros.
  template <int kMostRows>
  __device__ __forceinline__ static void request_lines(uint32_t to, const TensorView& from,
                                                       int first_row, int rows, int block) {
    constexpr DType kType = std::is_same_v<T, __half> ? DType::kF16 : DType::kBF16;
    const int columns = static_cast<int>(from.columns) - block * kBlockColumns;
    const size_t start = first_row * from.row_stride + block * kBlockColumns;
    const bool ragged = columns < kBlockColumns && columns % 8 != 0;
    if (from.dtype != kType || ragged || !is_aligned(from.data, 2 * from.row_stride)) {
#pragma unroll 1
      for (int row = 0, column = 2 * lane_index(); row < rows; ++row) {
        const auto value = [&](int i) {
          return i < columns ? read_any(from.dtype, from.data, start + row * from.row_stride + i)
                             : 0;
        };
        ptx::store_shared(to + 2 * index_in_block(row, column),
                          pack_pair<T>(value(column), value(column + 1)));
      }
      return;
    }
    const int column = lane_index() % 8 * 8;
    const T* piece =
        reinterpret_cast<const T*>(from.data) + start + lane_index() / 8 * from.row_stride + column;
#pragma unroll
    for (int first = 0; first < kMostRows; first += 4, piece += 4 * from.row_stride) {
      const int row = first + lane_index() / 8;
      if (row < rows) ptx::copy_16(to + 2 * index_in_block(row, column), piece, column < columns);
    }
  }

  __device__ __forceinline__ BandOperand load_band(int stage, int lanes_row) const {
    const int column = lane_index() / 8 * 8;
    return {ptx::load_matrices(line(stage, lanes_row, column)),
            ptx::load_matrices(line(stage, lanes_row, column + 32))};
  }

  // Rows past the end are stale memory, and reach only their own sums.
  template <class Block>
  __device__ __forceinline__ void multiply(int stage) {
    const int own = warp_index() * block_bytes_;
    const BlockOffsets offsets{own + lane_index() * 16,
                               own + matrix_.layout.block_bytes + lane_index() / 4 * 8, 0};
    ptx::wait_copies<kMostStages - 1>(stages_ - 1);
    __syncwarp();
    StoredWords words[kTiles];
    BandOperand bands[kBands];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      Block::fetch(words[tile], weights(stage, tile), 0, offsets);
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      bands[band] = load_band(stage, band * kBandRows + lane_index() % 8);
    const BandOperand gain = load_band(stage, kRows);
    __syncwarp();

    Block blocks[kTiles] = {{words[0], 0}, {words[1], 0}};
    if (call_.has_norm()) {
#pragma unroll
      for (Block& block : blocks) block.scale_columns(gain);
      add_squares(bands);
    }
#pragma unroll
    for (int i = 0; i < kTiles * kBands; ++i)
      blocks[i / kBands].times(bands[i % kBands]).add_to(sums_[i % kBands][i / kBands]);
  }

  // They are the diagonal of a band times itself.
  __device__ __forceinline__ void add_squares(const BandOperand (&bands)[kBands]) {
#pragma unroll
    for (int i = 0; i < kBlockSteps * kBands; ++i) {
      const int step = i / kBands;
      const uint32_t* halves = bands[i % kBands].half[step / 2].quarter + step % 2 * 2;
      ptx::mma<T>(squares_[i % kBands].value, {halves[0], 0, halves[1], 0}, halves[0], halves[1]);
    }
  }

  __device__ __forceinline__ void publish() const {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int band = i / 2;
      const int row = band * kBandRows + lane_index() % 4 * 2 + i % 2;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        warp_sums().products[warp_index()][row][tile * kTilePairs + lane_index() / 4] =
            sums_[band][tile].pair(i % 2);
      }
      if (row % kBandRows == lane_index() / 4)
        warp_sums().squares[warp_index()][row] = squares_[band].value[i % 2];
    }
  }

  const LinearArguments& call_;
  const PackedMatrix& matrix_;
  const int stages_;
  std::byte* const shared_;
  const int block_bytes_ = staged_block_bytes(matrix_.layout);
  const int first_tile_ = blockIdx.x % (matrix_.tiles / kTiles) * kTiles;
  const int first_row_ = blockIdx.x / (matrix_.tiles / kTiles) * kRows;
  const int rows_ = min(kRows, static_cast<int>(call_.x.rows) - first_row_);
  BandSums sums_[kBands][kTiles] = {};
  BandSums squares_[kBands] = {};
};

template <class T, int kRows>
__global__ void __launch_bounds__(kWorkerThreads, 1)
    few_rows(const __grid_constant__ LinearArguments call, const int stages) {
  extern __shared__ __align__(kLineBytes) std::byte shared[];
  wait_for_earlier_kernels();
  FewRows<T, kRows>(call, stages, shared).run();
}

template <class T, int kRows>
void launch(const SingleContext& context, const LinearArguments& call) {
  const PackedMatrix& matrix = call.matrix.packed;
  const size_t each = stage_bytes(matrix.layout, kRows);
  const int stages =
      std::min({kMostStages, rounds_of(matrix), static_cast<int>(context.shared_bytes / each)});
  const int ctas = matrix.tiles / kTiles * ceil_div<int>(call.x.rows, kRows);
  allow_shared_memory(reinterpret_cast<const void*>(few_rows<T, kRows>), context.shared_bytes);
  launch_early(context, few_rows<T, kRows>,
               {ctas, kWorkerThreads, std::max(stages * each, sizeof(WarpSums<kRows>))}, call,
               stages);
}

}  // namespace

void launch_few_rows(const SingleContext& context, const ops::LinearCall& call,
                     const DeviceMatrix& matrix) {
  with_16_bit_type(call.x.dtype, [&]<class T>() {
    (call.x.rows <= kBandRows ? launch<T, kBandRows>
                              : launch<T, kPassRows>)(context, LinearArguments::of(call, matrix));
  });
}

}  // namespace warpfuse::cuda
