// The products of a CTA's own rows with a tile of kPassing others, by wgmma or by mma.sync. Both
// lie in shared memory as copy_lines() leaves them, and each warp has 16 of the own rows.
#pragma once

#include "cuda/pass/launch.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace warpfuse::cuda {

template <class T, int kSlabs, int kOwnRows, int kPassing>
class TileProducts {
 public:
  using Scores = float[kPassing / 2];
  using Weights = ptx::Fragment[kPassing / 16];
  using Outputs = float[kSlabs * kBlockColumns / 2];

  // scores = own passingᵀ
  __device__ __forceinline__ static void start(Scores& scores, uint32_t own, uint32_t passing) {
    if constexpr (kCompiledForHopper) {
      const int group = ptx::warpgroup_index();
      const auto a = ptx::SharedOperand::at(own + group * ptx::kWarpgroupRows * kLineBytes);
      const auto b = ptx::SharedOperand::at(passing);
      ptx::begin_products();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int offset = step % kBlockSteps * kStepBytes;
        ptx::wgmma<T>(scores, a + (slab_of(step, kOwnRows) + offset),
                      b + (slab_of(step, kPassing) + offset), step > 0);
      }
      ptx::commit_products();
    } else {
#pragma unroll
      for (float& score : scores) score = 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const ptx::Fragment a = ptx::load_fragment(
            own + slab_of(step, kOwnRows) + warp_index() * kBlockBytes, step % kBlockSteps);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          ptx::mma<T>(sixteen(scores, block), a,
                      ptx::load_b_fragment(block_of(passing, step, block), step % kBlockSteps));
        }
      }
    }
  }

  // outputs += weights passing
  __device__ __forceinline__ static void start(Outputs& outputs, const Weights& weights,
                                               uint32_t passing) {
    if constexpr (kCompiledForHopper) {
      const auto b = ptx::SharedOperand::at(passing, kPassing * kLineBytes);
      ptx::begin_products();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        ptx::wgmma<T, true>(outputs, weights[block], b + block * kBlockBytes, true);
      ptx::commit_products();
    } else {
#pragma unroll
      for (int i = 0; i < kBlocks * kSteps; ++i) {
        const int block = i / kSteps, step = i % kSteps;
        ptx::mma<T>(
            sixteen(outputs, step), weights[block],
            ptx::load_b_fragment_transposed(block_of(passing, step, block), step % kBlockSteps));
      }
    }
  }

  // Until all but the last kPending products have finished, which makes `sums` ready.
  template <int kPending, class... Sums>
  __device__ __forceinline__ static void wait(Sums&... sums) {
    if constexpr (kCompiledForHopper) ptx::wait_products<kPending>(), (ptx::pin(sums), ...);
  }

 private:
  static constexpr int kSteps = kSlabs * kBlockSteps;
  static constexpr int kBlocks = kPassing / kBlockRows;

  __device__ static constexpr int slab_of(int step, int rows) {
    return step / kBlockSteps * rows * kLineBytes;
  }
  __device__ __forceinline__ static uint32_t block_of(uint32_t passing, int step, int block) {
    return passing + slab_of(step, kPassing) + block * kBlockBytes;
  }

  // The accumulators of 16 columns.
  __device__ __forceinline__ static auto& sixteen(float* sums, int index) {
    return reinterpret_cast<float (&)[2][4]>(sums[8 * index]);
  }
};

}  // namespace warpfuse::cuda
