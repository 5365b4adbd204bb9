// A thread's place in its CTA.
#pragma once

namespace warpfuse::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }
__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

}  // namespace warpfuse::cuda
