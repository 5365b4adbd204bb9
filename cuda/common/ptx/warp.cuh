// A thread's place in its CTA.
#pragma once

// For a long lambda, which the compiler would make a call. Across one, each wgmma waits for the one
// before, and a warpgroup cannot use the registers that it has gained.
#define WARPFUSE_INLINE __attribute__((always_inline))

namespace warpfuse::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }
__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

}  // namespace warpfuse::cuda
