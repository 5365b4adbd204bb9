// The handoff for many rows without sm_90a: a barrier across the grid. The helper warp signals and
// polls it, which leaves the workers free to fetch what does not depend on the last op.
#pragma once

#include "cuda/common/handoff.cuh"
#include "cuda/decode/worker.cuh"

namespace warpfuse::cuda {

// The workers sync with the helper twice for each barrier. These are the phases.
inline constexpr int kCtaDone = 0;
inline constexpr int kGridDone = 1;

// The workers' side. After wait(), the last op's results are visible as an earlier launch's are.
class GridBarrier : public KernelBoundary {
 public:
  // Syncs the CTA's workers too.
  __device__ __forceinline__ void arrive() {
    wait();
    sync_with_helper(kCtaDone);
    pending_ = true;
  }

  // Returns once all CTAs have arrived, and at once if that is already known.
  __device__ __forceinline__ void wait() {
    if (pending_) sync_with_helper(kGridDone);
    pending_ = false;
  }

  // Ends the helper.
  __device__ __forceinline__ void finish() {
    wait();
    if (threadIdx.x == 0) decode_shared().last_barrier_passed = true;
    sync_with_helper(kCtaDone);
  }

 private:
  bool pending_ = false;
};

__device__ __forceinline__ void run_barrier_warp(uint64_t* arrivals) {
  // Others may have arrived at the first barrier already, but this CTA has not.
  uint64_t goal = ptx::load_acquire(arrivals) / gridDim.x * gridDim.x;
  while (true) {
    sync_with_helper(kCtaDone);
    if (decode_shared().last_barrier_passed) return;
    goal += gridDim.x;
    if (lane_index() == 0) {
      ptx::increment_release(arrivals);
      spin_until([&] { return ptx::load_acquire(arrivals) >= goal; });
    }
    __syncwarp();
    sync_with_helper(kGridDone);
  }
}

}  // namespace warpfuse::cuda
