// How long a kernel may wait for its other CTAs.
#pragma once

#include <cstdint>

#include "core/math.h"

namespace warpfuse::cuda {

struct SpinLimit {
  static constexpr double kCyclesPerSecond = 2e9;  // roughly, on any GPU

  uint64_t cycles;
  int* expired;  // in mapped host memory; set when a kernel gives up
};

// Counts the cycles in which a thread runs, from readings of its multiprocessor's clock that are at
// most a millisecond apart. A pause, for another process, a debugger or sleep, adds kLongestGap.
class Stopwatch {
 public:
  static constexpr uint32_t kLongestGap = 1 << 22;

  WARPFUSE_HOST_DEVICE explicit Stopwatch(uint32_t now) : last_(now) {}

  WARPFUSE_HOST_DEVICE uint64_t cycles(uint32_t now) {
    const uint32_t gap = now - last_;
    last_ = now;
    return total_ += gap < kLongestGap ? gap : kLongestGap;
  }

 private:
  uint32_t last_;
  uint64_t total_ = 0;
};

}  // namespace warpfuse::cuda
