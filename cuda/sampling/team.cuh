// The CTAs that share one draw. They exchange only integer sums and maxima, so the result does not
// depend on how many they are.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/common/ptx/global.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/sampling/sampler.h"

namespace warpfuse::cuda {

inline constexpr int kTeamThreads = 512;  // of each CTA
inline constexpr int kTeamWarps = kTeamThreads / 32;

// Unsigned keys that sort as the floats do.
__device__ __forceinline__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // the sum turns -0 into 0
  return bits >> 31 ? ~bits : bits | 0x80000000U;
}

// A value and its token in one word, whose maximum is the best value's lowest token.
struct Ranked {
  uint64_t bits;

  __device__ static Ranked of(float value, int token) {
    return {static_cast<uint64_t>(key_of(value)) << 32 | ~static_cast<uint32_t>(token)};
  }
  __device__ int token() const { return ~static_cast<uint32_t>(bits); }
  __device__ float value() const {
    const uint32_t key = bits >> 32;
    return __uint_as_float(key >> 31 ? key & 0x7fffffffU : ~key);
  }
};

__device__ __forceinline__ void atomic_add(uint64_t& total, uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(&total), value);
}

class Team {
 public:
  __device__ Team(DrawScratch& scratch, const SpinLimit& limit)
      : scratch_(scratch), limit_(limit) {}

  // Each thread brings a value. The total can be read after sync(), or by the last CTA to leave.
  __device__ void raise(uint64_t& maximum, uint64_t value) const {
    value = reduce_cta(value, [](uint64_t a, uint64_t b) { return max(a, b); });
    if (threadIdx.x == 0) atomicMax(reinterpret_cast<unsigned long long*>(&maximum), value);
  }

  __device__ void add(uint64_t& total, uint64_t value) const {
    value = reduce_cta(value, [](uint64_t a, uint64_t b) { return a + b; });
    if (threadIdx.x == 0) atomic_add(total, value);
  }

  __device__ void sync() {
    goal_ += gridDim.x;
    __syncthreads();
    if (threadIdx.x == 0) {
      ptx::increment_release(&scratch_.arrivals);
      for (Stopwatch watch(clock()); !gave_up_ && ptx::load_acquire(&scratch_.arrivals) < goal_;) {
        gave_up_ = watch.cycles(clock()) >= limit_.cycles;
        if (gave_up_) *limit_.expired = 1;
      }
    }
    __syncthreads();
  }

  // True in the last CTA to leave, which sees all that the others did.
  __device__ bool leave() const {
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 &&
                            ptx::increment_acquire_release(&scratch_.departures) == gridDim.x - 1);
  }

 private:
  // Thread 0 gets the result. Zero must change nothing when combined.
  template <class Combine>
  __device__ static uint64_t reduce_cta(uint64_t value, Combine combine) {
    __shared__ uint64_t parts[kTeamWarps];
    value = reduce_lanes(value, combine);
    __syncthreads();
    if (lane_index() == 0) parts[warp_index()] = value;
    __syncthreads();
    return reduce_lanes<kTeamWarps>(parts[threadIdx.x % kTeamWarps], combine);
  }

  DrawScratch& scratch_;
  const SpinLimit& limit_;
  uint64_t goal_ = 0;
  bool gave_up_ = false;
};

}  // namespace warpfuse::cuda
