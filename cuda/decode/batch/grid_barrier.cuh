// The handoff for many rows: a barrier across the grid. A courier warp talks to the other CTAs,
// which leaves the workers free to fetch what does not depend on the last op.
#pragma once

#include "cuda/decode/worker.cuh"
#include "cuda/stages/handoff.cuh"

namespace warpfuse::cuda {

// The workers and the courier meet twice for each barrier.
inline constexpr int kCtaDone = 0;
inline constexpr int kGridDone = 1;

// The workers' side. After wait(), the last op's results are settled.
class GridBarrier : public Settled {
 public:
  // Syncs the CTA's workers too.
  __device__ __forceinline__ void arrive() {
    wait();
    meet(kCtaDone);
    pending_ = true;
  }

  // Returns once all CTAs have arrived, and at once if that is already known.
  __device__ __forceinline__ void wait() {
    if (pending_) meet(kGridDone);
    pending_ = false;
  }

  __device__ __forceinline__ void dismiss_courier() {
    wait();
    if (threadIdx.x == 0) decode_shared().courier_dismissed = true;
    meet(kCtaDone);
  }

 private:
  bool pending_ = false;
};

__device__ __forceinline__ void run_courier(uint64_t* arrivals) {
  // Others may have arrived at the first barrier already, but this CTA has not.
  uint64_t goal = ptx::load_acquire(arrivals) / gridDim.x * gridDim.x;
  while (true) {
    meet(kCtaDone);
    if (decode_shared().courier_dismissed) return;
    goal += gridDim.x;
    if (lane_index() == 0) {
      ptx::increment_release(arrivals);
      spin_until([&] { return ptx::load_acquire(arrivals) >= goal; });
    }
    __syncwarp();
    meet(kGridDone);
  }
}

template <int kBands>
struct BatchWorker : WorkerBase {
  static constexpr bool kSolo = false;

  __device__ explicit BatchWorker(const DecodeArguments& arguments)
      : WorkerBase(arguments, arguments.row_count) {}

  GridBarrier handoff;
};

}  // namespace warpfuse::cuda
