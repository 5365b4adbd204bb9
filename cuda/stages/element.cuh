// The element types of kernels, and small helpers that all of them use.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"
#include "cuda/ptx/warp.cuh"

namespace warpfuse::cuda {

// Calls `visit.operator()<T>()` with the device type of a 16-bit precision.
template <class Visitor>
void with_16_bit_type(DType dtype, Visitor visit) {
  if (dtype == DType::kF16) return visit.template operator()<__half>();
  visit.template operator()<__nv_bfloat16>();
}

template <class Visitor>
void with_type(DType dtype, Visitor visit) {
  if (dtype == DType::kF32) return visit.template operator()<float>();
  with_16_bit_type(dtype, visit);
}

template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return __bfloat1622float2(reinterpret_cast<const __nv_bfloat162&>(pair));
  }
}

// Two elements as one value: a word, or a float2.
template <class T>
__device__ __forceinline__ auto make_pair(float low, float high) {
  if constexpr (std::is_same_v<T, float>) {
    return float2{low, high};
  } else {
    return pack_pair<T>(low, high);
  }
}

template <class T>
using Pair = decltype(make_pair<T>(0, 0));

template <class T>
__device__ __forceinline__ void store_pair(T* to, float low, float high) {
  *reinterpret_cast<Pair<T>*>(to) = make_pair<T>(low, high);
}

template <class T>
__device__ __forceinline__ void store_quad(T* to, float4 values) {
  struct alignas(4 * sizeof(T)) Quad {
    Pair<T> low, high;
  };
  *reinterpret_cast<Quad*>(to) = {make_pair<T>(values.x, values.y),
                                  make_pair<T>(values.z, values.w)};
}

// These two flush subnormal numbers to zero, and take one instruction each.
__device__ __forceinline__ float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ __forceinline__ float fast_inverse(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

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

// Unlike fmaxf, it keeps a NaN.
__device__ __forceinline__ float larger_magnitude(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
  return larger;
}

__device__ __forceinline__ float largest_in_cta(float magnitude) {
  return reduce_cta(magnitude, [](float a, float b) { return larger_magnitude(a, b); });
}

}  // namespace warpfuse::cuda
