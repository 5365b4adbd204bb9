// A Linear over many rows, with mma.sync and cp.async. Each output is summed over the inputs in
// their order, so it does not depend on the tile size or on the other rows.
#include "cuda/handles.h"
#include "cuda/pass/kernels.h"
#include "cuda/pass/launch.cuh"
#include "cuda/prefill/staged_weights.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/stages/epilogue.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = 128;  // two by two warps

// A CTA computes kSize rows by kSize outputs.
template <int kSize_, int kStages_>
struct Shape {
  static constexpr int kSize = kSize_;
  static constexpr int kStages = kStages_;
  static constexpr int kWarpBlocks = kSize / 2 / kBlockRows;  // along each side
  static constexpr int kOperandBytes = kSize * kLineBytes;
  static constexpr int kSharedBytes = kStages * 2 * kOperandBytes;
  static constexpr int kPairs = kSize / 2;
  static constexpr int kSumsPitch = kPairs + 8;  // padded across banks
  static_assert(kSize * kSumsPitch * sizeof(float2) <= kSharedBytes);
};
using Large = Shape<128, 3>;
using Small = Shape<64, 6>;

template <class T, class S, Codes kCodes>
class Gemm {
 public:
  __device__ __forceinline__ Gemm(const LinearOp& op, const Workspace& space, const Pass& pass,
                                  void* shared)
      : op_(op), space_(space), pass_(pass), shared_(shared) {
    // Rows and tiles past the end repeat the last one, and their results are dropped.
    const PackedMatrix& matrix = op.matrix;
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      const size_t row =
          min(blockIdx.x * S::kSize + sweep * kBlockRows + threadIdx.x / 8, pass.row_count - 1);
      const int tile = min(blockIdx.y * kSweeps + sweep, matrix.tiles - 1);
      inputs_[sweep] = space.operand<T>(op) + row * matrix.padded_inputs() + threadIdx.x % 8 * 8;
      weights_[sweep] = matrix.tile(tile);
    }
  }

  // Each step's operands are loaded during the step before, across the barrier too.
  __device__ __forceinline__ void run() {
#pragma unroll
    for (int block = 0; block < S::kStages - 1; ++block) {
      request(block, 0, kSweeps);
      ptx::commit_copies();
    }
    wait_for_block();
    Operands operands[2];
    operands[0] = load(0, 0);
#pragma unroll 1
    for (int block = 0; block < op_.matrix.blocks; ++block) {
#pragma unroll
      for (int step = 0; step < kBlockSteps; ++step) {
        if (step == kBlockSteps - 1) {
          ptx::commit_copies();
          wait_for_block();
        }
        operands[(step + 1) % 2] = load(block + (step + 1) / kBlockSteps, (step + 1) % kBlockSteps);
        if (step < 2) request(block + S::kStages - 1, step * kSweeps / 2, kSweeps / 2);
        multiply(operands[step % 2]);
      }
    }
    __syncthreads();
    publish();
    __syncthreads();
    finish();
  }

 private:
  static constexpr int kSweeps = S::kSize / kBlockRows;  // in which the CTA copies an operand

  using Weights = StagedWeights<T, kCodes>;

  struct Operands {
    ptx::Fragment rows[S::kWarpBlocks];
    ptx::Fragment weights[S::kWarpBlocks];
  };

  __device__ static int warp_row() { return warp_index() / 2 * S::kWarpBlocks; }
  __device__ static int warp_column() { return warp_index() % 2 * S::kWarpBlocks; }

  // A stage holds 64 inputs of the rows, then of the weights.
  __device__ __forceinline__ uint32_t stage(unsigned block) const {
    return ptx::shared_address(shared_) + block % S::kStages * 2 * S::kOperandBytes;
  }

  __device__ __forceinline__ void request(int block, int first_sweep, int sweeps) const {
    if (block >= op_.matrix.blocks) return;
    const uint32_t inputs = stage(block) + 2 * index_in_block(threadIdx.x / 8, threadIdx.x % 8 * 8);
    const uint32_t weights = stage(block) + S::kOperandBytes + threadIdx.x * 16;
    const bool copies = Weights::has_byte(op_.matrix.layout, threadIdx.x * 16);
    const unsigned source = Weights::source(op_.matrix.layout, block, threadIdx.x * 16);
#pragma unroll
    for (int sweep = first_sweep; sweep < first_sweep + sweeps; ++sweep) {
      ptx::copy_16(inputs + sweep * kBlockBytes, inputs_[sweep] + block * kBlockColumns);
      if (copies) ptx::copy_16(weights + sweep * kBlockBytes, weights_[sweep] + source);
    }
  }

  __device__ __forceinline__ static void wait_for_block() {
    ptx::wait_copies<S::kStages - 2>();
    __syncthreads();
  }

  __device__ __forceinline__ Operands load(int block, int step) const {
    Operands operands;
#pragma unroll
    for (int i = 0; i < S::kWarpBlocks; ++i) {
      operands.rows[i] = ptx::load_fragment(stage(block) + (warp_row() + i) * kBlockBytes, step);
      operands.weights[i] =
          Weights::load(op_.matrix.layout,
                        stage(block) + S::kOperandBytes + (warp_column() + i) * kBlockBytes, step);
    }
    return operands;
  }

  __device__ __forceinline__ void multiply(const Operands& operands) {
#pragma unroll
    for (int i = 0; i < S::kWarpBlocks; ++i) {
#pragma unroll
      for (int j = 0; j < S::kWarpBlocks; ++j)
        ptx::mma<T>(sums_[i][j], operands.rows[i], operands.weights[j]);
    }
  }

  // Lays the sums out as [row][pair], so that a warp finishes neighbouring outputs together.
  __device__ __forceinline__ void publish() const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 2 * S::kWarpBlocks; ++i) {
      const int row = warp_row() * kBlockRows + i * 8 + lane / 4;
#pragma unroll
      for (int j = 0; j < S::kWarpBlocks; ++j) {
        const int pair = (warp_column() + j) * kTilePairs + lane % 4 * 2;
        const auto& [top, bottom] = sums_[i / 2][j];
        const int at = i % 2 * 2;
        reinterpret_cast<float4&>(published(row, pair)) = {top[at], bottom[at], top[at + 1],
                                                           bottom[at + 1]};
      }
    }
  }

  __device__ __forceinline__ void finish() const {
    constexpr int kRowStep = kThreads / S::kPairs;
    constexpr int kRowsAtOnce = 8;  // whose loads overlap
    const int pair = threadIdx.x % S::kPairs;
    if (blockIdx.y * S::kPairs + pair >= op_.pairs()) return;
    Settled handoff;
    const PairEpilogue<T> epilogue(op_, space_, blockIdx.y * S::kPairs + pair);
    const int first_row = blockIdx.x * S::kSize;
    const int rows = min(S::kSize, pass_.row_count - first_row);
    for (int start = threadIdx.x / S::kPairs; start < rows; start += kRowsAtOnce * kRowStep) {
      PairTarget targets[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const int row = first_row + min(start + i * kRowStep, rows - 1);
        const Row place = op_.finish == Finish::kAppendHeads ? pass_.rows[row] : Row{};
        targets[i] = epilogue.prepare(row, place, handoff);
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const int row = start + i * kRowStep;
        if (row < rows) epilogue.finish(targets[i], published(row, pair), handoff);
      }
    }
  }

  __device__ __forceinline__ float2& published(int row, int pair) const {
    return static_cast<float2*>(shared_)[row * S::kSumsPitch + pair];
  }

  const LinearOp& op_;
  const Workspace& space_;
  const Pass& pass_;
  void* shared_;
  const T* inputs_[kSweeps];
  const std::byte* weights_[kSweeps];
  float sums_[S::kWarpBlocks][S::kWarpBlocks][2][4] = {};
};

template <class T, class S, Codes kCodes>
__global__ void __launch_bounds__(kThreads, 2)
    gemm(const __grid_constant__ LinearOp op, const __grid_constant__ Workspace space,
         const __grid_constant__ Pass pass) {
  extern __shared__ __align__(128) std::byte shared[];
  if (!kCompiledForHopper) Gemm<T, S, kCodes>(op, space, pass, shared).run();
}

template <class S>
dim3 grid_for(const LinearOp& op, const Pass& pass) {
  return dim3(ceil_div(pass.row_count, S::kSize), ceil_div(op.pairs(), S::kPairs));
}

template <class S>
auto kernel_for(DType precision, Codes codes) {
  void (*kernel)(LinearOp, Workspace, Pass) = nullptr;
  with_16_bit_type(precision, [&]<class T>() {
    with_codes(codes, [&]<Codes kCodes>() { kernel = gemm<T, S, kCodes>; });
  });
  return kernel;
}

template <class S>
void prepare(DType precision, Codes codes) {
  allow_shared_memory(reinterpret_cast<const void*>(kernel_for<S>(precision, codes)),
                      S::kSharedBytes);
}

template <class S>
void launch(const PrefillContext& context, const LinearOp& op, const Pass& pass) {
  const auto kernel = kernel_for<S>(context.precision, op.matrix.layout.codes);
  kernel<<<grid_for<S>(op, pass), kThreads, S::kSharedBytes, context.stream>>>(op, context.space,
                                                                               pass);
}

}  // namespace

void prepare_gemm(const PrefillContext& context) {
  for (const Codes codes : {Codes::kNone, Codes::kInt8, Codes::kFp8, Codes::kInt4}) {
    prepare<Large>(context.precision, codes);
    prepare<Small>(context.precision, codes);
  }
}

void launch_gemm(const PrefillContext& context, const LinearOp& op, const Pass& pass) {
  const dim3 grid = grid_for<Large>(op, pass);
  const bool fills_the_gpu = static_cast<int>(grid.x * grid.y) >= context.multiprocessors * 3 / 4;
  if (fills_the_gpu && pass.row_count > Small::kSize) return launch<Large>(context, op, pass);
  launch<Small>(context, op, pass);
}

}  // namespace warpfuse::cuda
