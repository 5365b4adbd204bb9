// The handoff for many rows: a barrier across the grid. A courier warp talks to the other CTAs,
// which leaves the workers free to fetch what does not depend on the last op.
#pragma once

#include "cuda/decode/worker.cuh"
#include "cuda/stages/handoff.cuh"

namespace warpfuse::cuda {

using CtaDone = ptx::NamedBarrier<2, kWorkerThreads + 32>;
using GridDone = ptx::NamedBarrier<3, kWorkerThreads + 32>;

// The workers' side. After wait(), the last op's results are settled.
class GridBarrier : public Settled {
 public:
  // Syncs the CTA's workers too.
  __device__ __forceinline__ void arrive() {
    wait();
    CtaDone::sync();
    pending_ = true;
  }

  // Returns once all CTAs have arrived, and at once if that is already known.
  __device__ __forceinline__ void wait() {
    if (pending_) GridDone::sync();
    pending_ = false;
  }

  __device__ __forceinline__ void dismiss_courier(DecodeShared& shared) {
    wait();
    if (threadIdx.x == 0) shared.finished = true;
    CtaDone::sync();
  }

 private:
  bool pending_ = false;
};

__device__ __forceinline__ void run_courier(const DecodeArguments& arguments,
                                            const DecodeShared& shared) {
  Watchdog watchdog(arguments.spin_limit);
  // Others may have arrived at the first barrier already, but this CTA has not.
  uint64_t goal = ptx::load_acquire(arguments.arrivals) / gridDim.x * gridDim.x;
  while (true) {
    CtaDone::sync();
    if (shared.finished) return;
    goal += gridDim.x;
    if (lane_index() == 0) {
      ptx::increment_release(arguments.arrivals);
      watchdog.spin_until([&] { return ptx::load_acquire(arguments.arrivals) >= goal; });
    }
    __syncwarp();
    GridDone::arrive();
  }
}

template <int kBands>
struct BatchWorker : WorkerBase {
  static constexpr bool kSolo = false;

  __device__ BatchWorker(const DecodeArguments& arguments, DecodeShared& shared)
      : WorkerBase(arguments, shared, arguments.row_count) {}

  GridBarrier handoff;
};

}  // namespace warpfuse::cuda
