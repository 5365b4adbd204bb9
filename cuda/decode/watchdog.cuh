// Bounding the decode kernel's waits. One warp watches the clock, so that the many spins need only
// look at a flag. Once that is raised every wait ends, and the kernel finishes with wrong data,
// which the host discards. A trap would instead poison the whole process's CUDA context.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/common/ptx/mbarrier.cuh"
#include "cuda/common/spin_limit.h"
#include "cuda/decode/shared_layout.h"

namespace warpfuse::cuda {

__device__ __forceinline__ bool past_deadline() {
  return *static_cast<volatile int*>(&decode_shared().past_deadline) != 0;
}

template <class Ready>
__device__ __forceinline__ void spin_until(Ready ready) {
#pragma unroll 1
  while (!ready() && !past_deadline()) {
  }
}

// The same for a whole warp, until all its lanes are ready.
template <class Ready>
__device__ __forceinline__ void spin_until_all(Ready ready) {
#pragma unroll 1
  while (!__all_sync(kAllLanes, ready()) && !__any_sync(kAllLanes, past_deadline())) {
  }
}

// Each of the CTA's other warps calls this last.
__device__ __forceinline__ void dismiss_watchdog() {
  __syncwarp();
  if (lane_index() == 0) ptx::mbarrier_arrive(ptx::shared_address(&decode_shared().finished));
}

__device__ __forceinline__ void run_watchdog(const SpinLimit& limit) {
  if (lane_index() != 0) return;
  for (Stopwatch watch(clock()); watch.cycles(clock()) < limit.cycles;) {
    if (ptx::mbarrier_sleep_wait(ptx::shared_address(&decode_shared().finished), 0)) return;
  }
  *limit.expired = 1;
  atomicExch(&decode_shared().past_deadline, 1);
}

}  // namespace warpfuse::cuda
