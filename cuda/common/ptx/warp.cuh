// A thread's place in its CTA.
#pragma once

#include <cstdint>

// For a long lambda, which the compiler would make a call. Across one, each wgmma waits for the one
// before, and a warpgroup cannot use the registers that it has gained.
#define WARPFUSE_INLINE __attribute__((always_inline))

namespace warpfuse::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;

// Volatile, or the compiler would hoist every offset that follows from it out of the persistent
// kernel's loop over ops, and keep them all in registers.
__device__ __forceinline__ unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}

__device__ __forceinline__ int warp_index() { return thread_index() / 32; }
__device__ __forceinline__ int lane_index() { return thread_index() % 32; }

}  // namespace warpfuse::cuda
