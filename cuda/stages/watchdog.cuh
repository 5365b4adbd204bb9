// Spinning with a deadline.
#pragma once

#include "cuda/ops.h"
#include "cuda/ptx/global.cuh"

namespace warpfuse::cuda {

// Once any wait in the grid gives up, every wait does, and the kernel runs out on wrong data for
// the host to discard. A trap would instead poison the whole process's CUDA context.
class Watchdog {
 public:
  __device__ explicit Watchdog(const SpinLimit& limit) : limit_(limit) {}

  template <class Ready>
  __device__ __forceinline__ void spin_until(Ready ready) {
    uint64_t start = 0;
#pragma unroll 1
    for (int tries = 1; !ready() && !expired_; ++tries) {
      if (__builtin_expect(tries % kTriesPerLook == 0, false)) look_at_clock(start);
    }
  }

  __device__ bool expired() const { return expired_; }

 private:
  static constexpr int kTriesPerLook = 64;
  static constexpr uint64_t kQuietNanoseconds = 1'000'000;  // reading the flag crosses the bus

  __device__ __forceinline__ void look_at_clock(uint64_t& start) {
    const uint64_t now = ptx::nanoseconds();
    if (start == 0) start = now;
    volatile int* flag = limit_.expired;
    if (now - start >= limit_.nanoseconds || (now - start > kQuietNanoseconds && *flag != 0)) {
      *flag = 1;
      expired_ = true;
    }
  }

  const SpinLimit& limit_;
  bool expired_ = false;
};

}  // namespace warpfuse::cuda
