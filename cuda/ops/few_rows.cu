// One Linear as a launch of its own, made of decode's blocks. A CTA takes two tiles and up to 64
// rows, and warp w has blocks w, w + 8 and so on. There is no op before it to hide behind, so in
// place of a loader each warp asks at once for as much as its share of shared memory holds.
//
// A norm's gain goes into the weights, so that the rows are multiplied as they are, and can neither
// overflow nor lose bits.
#include <algorithm>

#include "cuda/common/dequantize.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/decode/block_product.cuh"
#include "cuda/decode/shared_layout.h"
#include "cuda/ops/kernels.h"
#include "cuda/ops/linear_arguments.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kTiles = 2;
constexpr int kPairs = kTiles * kTilePairs;
constexpr int kMostBuffers = 8;

// A buffer holds a K iteration: [tile][warp] blocks of weights, then for each warp its 64 columns
// of the rows and of the gain.
WARPFUSE_HOST_DEVICE int shared_block_bytes(const TileLayout& layout) {
  return layout.block_bytes + round_up<int>(layout.scale_bytes, kBlockRowBytes);
}

WARPFUSE_HOST_DEVICE int buffer_bytes(const TileLayout& layout, int rows) {
  return kWorkerWarps * (kTiles * shared_block_bytes(layout) + (rows + 1) * kBlockRowBytes);
}

// Takes the buffers' place in the end.
template <int kRows>
struct WarpSums {
  float2 products[kWorkerWarps][kRows][kPairs + 2];  // padded across banks
  float squares[kWorkerWarps][kRows];
};

template <class T, int kRows>
class FewRows {
 public:
  __device__ __forceinline__ FewRows(const LinearArguments& call, int buffers, std::byte* shared)
      : call_(call), matrix_(call.matrix.packed), buffers_(buffers), shared_(shared) {}

  __device__ __forceinline__ void run() {
    const int output = first_tile_ * kBlockRows + threadIdx.x % kPairs * 2;
    const float2 bias{element_or(call_.bias, output, 0), element_or(call_.bias, output + 1, 0)};
    with_block_type<T>(matrix_.layout, [&]<class Block>() { accumulate<Block>(); });

    // Add up the warps' sums through shared memory, and run the epilogue
    __syncthreads();
    store_sums();
    __syncthreads();
    for (int row = threadIdx.x / kPairs; row < rows_; row += kWorkerThreads / kPairs) {
      const auto [first, second] = add_in_order<kWorkerWarps>(
          [&](int warp) { return warp_sums().products[warp][row][threadIdx.x % kPairs]; });
      float squares = 0;
#pragma unroll
      for (const auto& of_warp : warp_sums().squares) squares += of_warp[row];
      call_.finish<T>(first_row_ + row, output, first, squares, bias.x);
      call_.finish<T>(first_row_ + row, output + 1, second, squares, bias.y);
    }
  }

 private:
  static constexpr int kRowTiles = kRows / kMmaRows;

  __device__ __forceinline__ WarpSums<kRows>& warp_sums() const {
    return *reinterpret_cast<WarpSums<kRows>*>(shared_);
  }

  // Without the warp's offset.
  __device__ __forceinline__ uint32_t weights(int buffer, int tile) const {
    return ptx::shared_address(shared_) + buffer * buffer_bytes(matrix_.layout, kRows) +
           tile * kWorkerWarps * block_bytes_;
  }

  // Row kRows is the gain.
  __device__ __forceinline__ uint32_t inputs(int buffer, int row, int column) const {
    return weights(buffer, kTiles) + warp_index() * (kRows + 1) * kBlockRowBytes +
           2 * index_in_block(row, column);
  }

  // Each K iteration asks for the one that is `buffers_` ahead, so the first few only ask.
  template <class Block>
  __device__ __forceinline__ void accumulate() {
    int buffer = 0;
#pragma unroll 1
    for (int block = warp_index() - buffers_ * kWorkerWarps; block < matrix_.blocks;
         block += kWorkerWarps) {
      if (block >= 0) multiply<Block>(buffer);
      if (const int ahead = block + buffers_ * kWorkerWarps; ahead < matrix_.blocks)
        request<Block>(buffer, ahead);
      ptx::cp_async_commit();
      if (++buffer == buffers_) buffer = 0;
    }
#pragma unroll
    for (int i = 0; i < kRowTiles * kTiles; ++i)
      sums_[i / kTiles][i % kTiles] *= Block::kSumsFactor;
  }

  template <class Block>
  __device__ __forceinline__ void request(int buffer, int block) const {
    using Weights = SharedBlock<T, Block::kType>;
#pragma unroll
    for (int start = 0; start < Weights::kCodeBytes + kBlockRowBytes; start += 32 * 16) {
      const int at = start + lane_index() * 16;
      if (at >= kBlockBytes || !Weights::has_byte(matrix_.layout, at)) continue;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        ptx::cp_async_16(
            weights(buffer, tile) + warp_index() * block_bytes_ + at,
            matrix_.tile(first_tile_ + tile) + Weights::source(matrix_.layout, block, at));
      }
    }
    request_rows<kRows>(inputs(buffer, 0, 0), call_.x, first_row_, rows_, block);
    if (call_.has_norm()) request_rows<1>(inputs(buffer, kRows, 0), call_.norm.gain, 0, 1, block);
  }

  // Columns past the end become zeros.
  template <int kMostRows>
  __device__ __forceinline__ static void request_rows(uint32_t to, const TensorView& from,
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
    const T* source =
        reinterpret_cast<const T*>(from.data) + start + lane_index() / 8 * from.row_stride + column;
#pragma unroll
    for (int first = 0; first < kMostRows; first += 4, source += 4 * from.row_stride) {
      const int row = first + lane_index() / 8;
      if (row < rows)
        ptx::cp_async_16(to + 2 * index_in_block(row, column), source, column < columns);
    }
  }

  __device__ __forceinline__ RowFragments load_rows(int buffer, int lanes_row) const {
    const int column = lane_index() / 8 * 8;
    return {ptx::ldmatrix(inputs(buffer, lanes_row, column)),
            ptx::ldmatrix(inputs(buffer, lanes_row, column + 32))};
  }

  // Rows past the end are stale memory, and reach only their own sums.
  template <class Block>
  __device__ __forceinline__ void multiply(int buffer) {
    const int own = warp_index() * block_bytes_;
    const BlockOffsets offsets{own + lane_index() * 16,
                               own + matrix_.layout.block_bytes + lane_index() / 4 * 8, 0};

    // Load the fragments, which frees the buffer
    ptx::cp_async_wait<kMostBuffers - 1>(buffers_ - 1);
    __syncwarp();
    WeightFragments words[kTiles];
    RowFragments rows[kRowTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      Block::load(words[tile], weights(buffer, tile), 0, offsets);
#pragma unroll
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile)
      rows[row_tile] = load_rows(buffer, row_tile * kMmaRows + lane_index() % 8);
    const RowFragments gain = load_rows(buffer, kRows);
    __syncwarp();

    // Dequantise, fold the gain in, and multiply
    Block blocks[kTiles] = {{words[0], 0}, {words[1], 0}};
    if (call_.has_norm()) {
#pragma unroll
      for (Block& block : blocks) block.scale_columns(gain);
      add_squares(rows);
    }
#pragma unroll
    for (int i = 0; i < kTiles * kRowTiles; ++i)
      blocks[i / kRowTiles].times(rows[i % kRowTiles]).add_to(sums_[i % kRowTiles][i / kRowTiles]);
  }

  // The rows' sums of squares are the diagonal of the rows times their transpose.
  __device__ __forceinline__ void add_squares(const RowFragments (&rows)[kRowTiles]) {
#pragma unroll
    for (int i = 0; i < kBlockSteps * kRowTiles; ++i) {
      const int step = i / kRowTiles;
      const uint32_t* halves = rows[i % kRowTiles].half[step / 2].reg + step % 2 * 2;
      ptx::mma<T>(squares_[i % kRowTiles].value, {halves[0], 0, halves[1], 0}, halves[0],
                  halves[1]);
    }
  }

  __device__ __forceinline__ void store_sums() const {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int row_tile = i / 2;
      const int row = row_tile * kMmaRows + lane_index() % 4 * 2 + i % 2;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        warp_sums().products[warp_index()][row][tile * kTilePairs + lane_index() / 4] =
            sums_[row_tile][tile].pair(i % 2);
      }
      if (row % kMmaRows == lane_index() / 4)
        warp_sums().squares[warp_index()][row] = squares_[row_tile].value[i % 2];
    }
  }

  const LinearArguments& call_;
  const PackedMatrix& matrix_;
  const int buffers_;
  std::byte* const shared_;
  const int block_bytes_ = shared_block_bytes(matrix_.layout);
  const int first_tile_ = blockIdx.x % (matrix_.tiles / kTiles) * kTiles;
  const int first_row_ = blockIdx.x / (matrix_.tiles / kTiles) * kRows;
  const int rows_ = min(kRows, static_cast<int>(call_.x.rows) - first_row_);
  Accumulator sums_[kRowTiles][kTiles] = {};
  Accumulator squares_[kRowTiles] = {};
};

template <class T, int kRows>
__global__ void __launch_bounds__(kWorkerThreads, 1)
    few_rows(const __grid_constant__ LinearArguments call, const int buffers) {
  extern __shared__ __align__(kBlockRowBytes) std::byte shared[];
  grid_dependency_sync();
  FewRows<T, kRows>(call, buffers, shared).run();
}

template <class T, int kRows>
void launch(const OpsContext& context, const LinearArguments& call) {
  const PackedMatrix& matrix = call.matrix.packed;
  const size_t each = buffer_bytes(matrix.layout, kRows);
  const int buffers =
      std::min({kMostBuffers, k_iterations(matrix), static_cast<int>(context.shared_bytes / each)});
  const int ctas = matrix.tiles / kTiles * ceil_div<int>(call.x.rows, kRows);
  allow_shared_memory(reinterpret_cast<const void*>(few_rows<T, kRows>), context.shared_bytes);
  launch_dependent(context, few_rows<T, kRows>,
                   {ctas, kWorkerThreads, std::max(buffers * each, sizeof(WarpSums<kRows>))}, call,
                   buffers);
}

}  // namespace

void launch_few_rows(const OpsContext& context, const ops::LinearCall& call,
                     const DeviceMatrix& matrix) {
  // Of the sizes that the rows can fill, the largest that shared memory holds
  const auto suits = [&](int rows, int fewer, size_t buffers) {
    return call.x.rows > fewer &&
           buffers * buffer_bytes(matrix.packed.layout, rows) <= context.shared_bytes;
  };
  with_16_bit_type(call.x.dtype, [&]<class T>() {
    const auto launcher = suits(64, 32, 2)         ? launch<T, 64>
                          : suits(32, kMmaRows, 1) ? launch<T, 32>
                                                   : launch<T, kMmaRows>;
    launcher(context, LinearArguments::of(call, matrix));
  });
}

}  // namespace warpfuse::cuda
