// The products of a CTA's own rows with a tile of kStreamedRows others, by wgmma or by mma.sync.
// Both lie in shared memory as copy_rows() leaves them, and each warp has 16 of the own rows.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/ptx/wgmma.cuh"

namespace warpfuse::cuda {

template <class T, int kHeadChunks, int kOwnRows, int kStreamedRows>
class TileProducts {
 public:
  using Scores = float[kStreamedRows / 2];
  using Weights = ptx::Fragment[kStreamedRows / 16];
  using Outputs = float[kHeadChunks * kBlockColumns / 2];

  // scores = own streamedᵀ
  __device__ __forceinline__ static void start(Scores& scores, uint32_t own, uint32_t streamed) {
    if constexpr (kCompiledForSm90) {
      const int group = ptx::warpgroup_index();
      const auto a = ptx::MatrixDescriptor::at(own + group * ptx::kWarpgroupRows * kBlockRowBytes);
      const auto b = ptx::MatrixDescriptor::at(streamed);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int offset = step % kBlockSteps * kStepBytes;
        ptx::wgmma<T>(scores, a + (chunk_offset(step, kOwnRows) + offset),
                      b + (chunk_offset(step, kStreamedRows) + offset), step > 0);
      }
      ptx::wgmma_commit();
    } else {
#pragma unroll
      for (float& score : scores) score = 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const ptx::Fragment a = ptx::load_fragment(
            own + chunk_offset(step, kOwnRows) + warp_index() * kBlockBytes, step % kBlockSteps);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          ptx::mma<T>(sixteen(scores, block), a,
                      ptx::load_b_fragment(block_of(streamed, step, block), step % kBlockSteps));
        }
      }
    }
  }

  // outputs += weights streamed
  __device__ __forceinline__ static void start(Outputs& outputs, const Weights& weights,
                                               uint32_t streamed) {
    if constexpr (kCompiledForSm90) {
      const auto b = ptx::MatrixDescriptor::at(streamed, kStreamedRows * kBlockRowBytes);
      ptx::wgmma_fence();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        ptx::wgmma<T, true>(outputs, weights[block], b + block * kBlockBytes, true);
      ptx::wgmma_commit();
    } else {
#pragma unroll
      for (int i = 0; i < kBlocks * kSteps; ++i) {
        const int block = i / kSteps, step = i % kSteps;
        ptx::mma<T>(
            sixteen(outputs, step), weights[block],
            ptx::load_b_fragment_transposed(block_of(streamed, step, block), step % kBlockSteps));
      }
    }
  }

  // Until all but the last kPending products have finished, which makes `sums` ready.
  template <int kPending, class... Sums>
  __device__ __forceinline__ static void wait(Sums&... sums) {
    if constexpr (kCompiledForSm90) ptx::wgmma_wait<kPending>(), (ptx::fence_operands(sums), ...);
  }

 private:
  static constexpr int kSteps = kHeadChunks * kBlockSteps;
  static constexpr int kBlocks = kStreamedRows / kBlockRows;

  __device__ static constexpr int chunk_offset(int step, int rows) {
    return step / kBlockSteps * rows * kBlockRowBytes;
  }
  __device__ __forceinline__ static uint32_t block_of(uint32_t streamed, int step, int block) {
    return streamed + chunk_offset(step, kStreamedRows) + block * kBlockBytes;
  }

  // The accumulators of 16 columns.
  __device__ __forceinline__ static auto& sixteen(float* sums, int index) {
    return reinterpret_cast<float (&)[2][4]>(sums[8 * index]);
  }
};

}  // namespace warpfuse::cuda
