// The element types of kernels, and pairs of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"
#include "core/error.h"
#include "core/math.h"
#include "cuda/common/ptx/warp.cuh"
#include "cuda/common/target.h"

namespace warpfuse::cuda {

// Whether the target has arithmetic in this type.
template <class T>
inline constexpr bool kTargetHas = !kCompiledForSm75 || !std::is_same_v<T, __nv_bfloat16>;

// Calls `visit.operator()<T>()` with the device type of a 16-bit DType.
template <class Visitor>
void with_16_bit_type(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kF16:
      return visit.template operator()<__half>();
    case DType::kBF16:
      return visit.template operator()<__nv_bfloat16>();
    case DType::kF32:
      break;
  }
  fail<std::logic_error>("this kernel takes only 16-bit types");
}

// The same for any type, on the device too.
WARPFUSE_DISPATCH
template <class Visitor>
WARPFUSE_HOST_DEVICE decltype(auto) with_type(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kF32:
      return visit.template operator()<float>();
    case DType::kF16:
      return visit.template operator()<__half>();
    case DType::kBF16:
      return visit.template operator()<__nv_bfloat16>();
  }
  __builtin_unreachable();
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
__device__ __forceinline__ float2 unpack_pair(float2 pair) {
  return pair;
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
struct alignas(4 * sizeof(T)) Quad {
  Pair<T> low, high;
};

template <class T>
__device__ __forceinline__ Quad<T> make_quad(float4 values) {
  return {make_pair<T>(values.x, values.y), make_pair<T>(values.z, values.w)};
}

template <class T>
__device__ __forceinline__ void store_quad(T* to, float4 values) {
  *reinterpret_cast<Quad<T>*>(to) = make_quad<T>(values);
}

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ __forceinline__ float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ __forceinline__ float4 operator*(float a, float4 b) { return float4{a, a, a, a} * b; }

__device__ __forceinline__ float4 multiply_add(float a, float4 b, float4 c) {
  return {fmaf(a, b.x, c.x), fmaf(a, b.y, c.y), fmaf(a, b.z, c.z), fmaf(a, b.w, c.w)};
}

__device__ __forceinline__ float dot(float4 a, float4 b) {
  return fmaf(a.x, b.x, a.y * b.y) + fmaf(a.z, b.z, a.w * b.w);
}

}  // namespace warpfuse::cuda
