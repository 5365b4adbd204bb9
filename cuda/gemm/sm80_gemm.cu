// A Linear over many rows, with mma.sync and cp.async. Each output is summed over K in order, so it
// does not depend on the tile size or on the other rows.
#include "cuda/common/dequantize.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/handles.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/gemm/gemm.h"

namespace warpfuse::cuda {
namespace {

constexpr int kSm80GemmThreads = 128;  // two by two warps

// A CTA computes kSize rows by kSize outputs.
template <int kSize_, int kBuffers_>
struct GemmShape {
  static constexpr int kSize = kSize_;
  static constexpr int kBuffers = kBuffers_;
  static constexpr int kOperandBytes = kSize * kBlockRowBytes;
  static constexpr int kSharedBytes = kBuffers * 2 * kOperandBytes;
  static constexpr int kPairs = kSize / 2;
  static constexpr int kSumsPitch = kPairs + 8;  // padded across banks
  static_assert(kSize * kSumsPitch * sizeof(float2) <= kSharedBytes);
};
using Large = GemmShape<128, 3>;
using Small = GemmShape<64, 6>;
using Sm75 = GemmShape<64, 2>;  // whose copies do not overlap, so two CTAs take turns

template <class T, class S, QuantType kType>
class Gemm {
 public:
  __device__ __forceinline__ Gemm(const LinearOp& op, const Pass& pass, void* shared)
      : op_(op), pass_(pass), shared_(shared) {
    // Rows and tiles past the end repeat the last one, and their results are dropped.
    const PackedMatrix& matrix = op.matrix;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const size_t row =
          min(blockIdx.x * S::kSize + i * kBlockRows + threadIdx.x / 8, pass.row_count - 1);
      const int tile = min(blockIdx.y * kBlocks + i, matrix.tiles - 1);
      inputs_[i] = op.operand<T>() + row * matrix.padded_inputs() + threadIdx.x % 8 * 8;
      weights_[i] = matrix.tile(tile);
    }
  }

  __device__ __forceinline__ void run() {
    // Fill the pipeline
#pragma unroll
    for (int block = 0; block < S::kBuffers - 1; ++block) {
      request(block, 0, kBlocks);
      ptx::cp_async_commit();
    }
    wait_for_block();

    // Mainloop. Each step's fragments are loaded during the step before, across the barrier too,
    // and the copies are spread over two steps, so that neither holds up the MMAs
    Operands operands[2];
    operands[0] = load(0, 0);
#pragma unroll 1
    for (int block = 0; block < op_.matrix.blocks; ++block) {
#pragma unroll
      for (int step = 0; step < kBlockSteps; ++step) {
        if (step == kBlockSteps - 1) {
          ptx::cp_async_commit();
          wait_for_block();
        }
        operands[(step + 1) % 2] = load(block + (step + 1) / kBlockSteps, (step + 1) % kBlockSteps);
        if (step < 2) request(block + S::kBuffers - 1, step * kBlocks / 2, kBlocks / 2);
        multiply(operands[step % 2]);
      }
    }

    // Epilogue, through the pipeline's memory
    __syncthreads();
    store_to_staging();
    __syncthreads();
    finish();
  }

 private:
  static constexpr int kBlocks = S::kSize / kBlockRows;  // of 16 rows, in each operand
  static constexpr int kWarpBlocks = kBlocks / 2;

  using Weights = SharedBlock<T, kType>;

  struct Operands {
    ptx::Fragment rows[kWarpBlocks];
    ptx::Fragment weights[kWarpBlocks];
  };

  __device__ static int warp_row() { return warp_index() / 2 * kWarpBlocks; }
  __device__ static int warp_column() { return warp_index() % 2 * kWarpBlocks; }

  // A buffer holds 64 inputs of the rows, then of the weights.
  __device__ __forceinline__ uint32_t buffer(unsigned block) const {
    return ptx::shared_address(shared_) + block % S::kBuffers * 2 * S::kOperandBytes;
  }

  __device__ __forceinline__ void request(int block, int first, int count) const {
    if (block >= op_.matrix.blocks) return;
    const uint32_t inputs =
        buffer(block) + 2 * index_in_block(threadIdx.x / 8, threadIdx.x % 8 * 8);
    const uint32_t weights = buffer(block) + S::kOperandBytes + threadIdx.x * 16;
    const bool copies = Weights::has_byte(op_.matrix.layout, threadIdx.x * 16);
    const unsigned source = Weights::source(op_.matrix.layout, block, threadIdx.x * 16);
#pragma unroll
    for (int i = first; i < first + count; ++i) {
      ptx::cp_async_16(inputs + i * kBlockBytes, inputs_[i] + block * kBlockColumns);
      if (copies) ptx::cp_async_16(weights + i * kBlockBytes, weights_[i] + source);
    }
  }

  __device__ __forceinline__ static void wait_for_block() {
    ptx::cp_async_wait<S::kBuffers - 2>();
    __syncthreads();
  }

  __device__ __forceinline__ Operands load(int block, int step) const {
    Operands operands;
#pragma unroll
    for (int i = 0; i < kWarpBlocks; ++i) {
      operands.rows[i] = ptx::load_fragment(buffer(block) + (warp_row() + i) * kBlockBytes, step);
      operands.weights[i] =
          Weights::load(op_.matrix.layout,
                        buffer(block) + S::kOperandBytes + (warp_column() + i) * kBlockBytes, step);
    }
    return operands;
  }

  __device__ __forceinline__ void multiply(const Operands& operands) {
#pragma unroll
    for (int i = 0; i < kWarpBlocks; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpBlocks; ++j)
        ptx::mma<T>(sums_[i][j], operands.rows[i], operands.weights[j]);
    }
  }

  // Lays the sums out as [row][pair], so that a warp finishes neighbouring outputs together.
  __device__ __forceinline__ void store_to_staging() const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 2 * kWarpBlocks; ++i) {
      const int row = warp_row() * kBlockRows + i * 8 + lane / 4;
#pragma unroll
      for (int j = 0; j < kWarpBlocks; ++j) {
        const int pair = (warp_column() + j) * kTilePairs + lane % 4 * 2;
        const auto& [top, bottom] = sums_[i / 2][j];
        const int at = i % 2 * 2;
        reinterpret_cast<float4&>(staged(row, pair)) = {top[at], bottom[at], top[at + 1],
                                                        bottom[at + 1]};
      }
    }
  }

  __device__ __forceinline__ void finish() const {
    constexpr int kRowStep = kSm80GemmThreads / S::kPairs;
    constexpr int kRowsAtOnce = 8;  // whose loads overlap
    const int pair = threadIdx.x % S::kPairs;
    if (blockIdx.y * S::kPairs + pair >= op_.pairs()) return;
    KernelBoundary handoff;
    const PairEpilogue<T> epilogue(op_, blockIdx.y * S::kPairs + pair);
    const int first_row = blockIdx.x * S::kSize;
    const int rows = min(S::kSize, pass_.row_count - first_row);
    for (int start = threadIdx.x / S::kPairs; start < rows; start += kRowsAtOnce * kRowStep) {
      PairTarget targets[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const int row = first_row + min(start + i * kRowStep, rows - 1);
        const Row place = op_.epilogue == Epilogue::kAppendToCache ? pass_.rows[row] : Row{};
        targets[i] = epilogue.prepare(row, place, handoff);
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const int row = start + i * kRowStep;
        if (row < rows) epilogue.finish(targets[i], staged(row, pair), handoff);
      }
    }
  }

  __device__ __forceinline__ float2& staged(int row, int pair) const {
    return static_cast<float2*>(shared_)[row * S::kSumsPitch + pair];
  }

  const LinearOp& op_;

  const Pass& pass_;
  void* shared_;
  const T* inputs_[kBlocks];
  const std::byte* weights_[kBlocks];
  float sums_[kWarpBlocks][kWarpBlocks][2][4] = {};
};

template <class T, class S, QuantType kType>
__global__ void __launch_bounds__(kSm80GemmThreads, 2)
    gemm(const __grid_constant__ LinearOp op, const __grid_constant__ Pass pass) {
  extern __shared__ __align__(128) std::byte shared[];
  if constexpr (!kCompiledForSm90 && kTargetHas<T> && kCompiledForSm75 == std::is_same_v<S, Sm75>)
    Gemm<T, S, kType>(op, pass, shared).run();
}

template <class S>
dim3 grid_for(const LinearOp& op, const Pass& pass) {
  return dim3(ceil_div(pass.row_count, S::kSize), ceil_div(op.pairs(), S::kPairs));
}

template <class S>
auto kernel_for(DType dtype, QuantType type) {
  void (*kernel)(LinearOp, Pass) = nullptr;
  with_16_bit_type(dtype, [&]<class T>() {
    with_packed_type<kAllStored>(type, [&]<QuantType kType>() { kernel = gemm<T, S, kType>; });
  });
  return kernel;
}

template <class S>
void prepare(DType dtype, QuantType type) {
  allow_shared_memory(reinterpret_cast<const void*>(kernel_for<S>(dtype, type)), S::kSharedBytes);
}

template <class S>
void launch(const PassContext& context, const LinearOp& op, const Pass& pass) {
  const auto kernel = kernel_for<S>(context.dtype, op.matrix.layout.type);
  kernel<<<grid_for<S>(op, pass), kSm80GemmThreads, S::kSharedBytes, context.stream>>>(op, pass);
}

}  // namespace

void prepare_sm80_gemm(const PassContext& context, const PackedMatrix& matrix) {
  if (context.sm75) return prepare<Sm75>(context.dtype, matrix.layout.type);
  prepare<Large>(context.dtype, matrix.layout.type);
  prepare<Small>(context.dtype, matrix.layout.type);
}

void launch_sm80_gemm(const PassContext& context, const LinearOp& op, const Pass& pass) {
  if (context.sm75) return launch<Sm75>(context, op, pass);
  const dim3 grid = grid_for<Large>(op, pass);
  const bool fills_the_gpu = static_cast<int>(grid.x * grid.y) >= context.multiprocessors * 3 / 4;
  if (fills_the_gpu && pass.row_count > Small::kSize) return launch<Large>(context, op, pass);
  launch<Small>(context, op, pass);
}

}  // namespace warpfuse::cuda
