// Sums and maxima over a warp or a CTA, in a fixed order.
#pragma once

#include "cuda/common/ptx/math.cuh"
#include "cuda/common/ptx/warp.cuh"

namespace warpfuse::cuda {

// Every lane of each group of kLanes gets the same bits.
template <int kLanes = 32, class Value, class Combine>
__device__ __forceinline__ Value reduce_lanes(Value value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int kLanes = 32, class Value>
__device__ __forceinline__ Value sum_lanes(Value value) {
  return reduce_lanes<kLanes>(value, [](Value a, Value b) { return a + b; });
}

template <int kLanes = 32, class Value>
__device__ __forceinline__ Value max_lanes(Value value) {
  return reduce_lanes<kLanes>(value, [](Value a, Value b) { return max(a, b); });
}

// One instruction from sm_80 on.
__device__ __forceinline__ uint32_t redux_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  return max_lanes(value);
#endif
}

// The sum over this lane and those before it.
template <class Value>
__device__ __forceinline__ Value inclusive_scan(Value value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Value before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

// Sixteen sums for a fifth of the shuffles. Lanes 2i and 2i + 1 get that of `values[i]`.
template <int kHalf = 8>
__device__ __forceinline__ float sum_each_over_lanes(float (&values)[16]) {
  const bool upper = (lane_index() & 2 * kHalf) != 0;
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const float low = values[i];
    const float high = values[kHalf + i];
    values[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, 2 * kHalf);
  }
  if constexpr (kHalf > 1) return sum_each_over_lanes<kHalf / 2>(values);
  return sum_lanes<2>(values[0]);
}

// As reduce_lanes(), over a whole CTA. A kernel may reach each call only once.
template <class Value, class Combine>
__device__ __forceinline__ Value reduce_cta(Value value, Combine combine) {
  __shared__ Value of_warps[32];
  value = reduce_lanes(value, combine);
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, of_warps[warp]);
  return value;
}

__device__ __forceinline__ float largest_in_cta(float magnitude) {
  return reduce_cta(magnitude, [](float a, float b) { return ptx::larger_magnitude(a, b); });
}

}  // namespace warpfuse::cuda
