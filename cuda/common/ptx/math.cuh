// Arithmetic in one instruction, which C++ has no way to ask for.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/common/target.h"

namespace warpfuse::cuda::ptx {

// Each hex digit of the selector picks a byte of the result: 0 to 3 that byte of the word, 4 a
// zero, and 8 to b the sign of that byte in all its bits.
__device__ __forceinline__ uint32_t permute(uint32_t word, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(selector));
  return result;
}

// Each half of a word, twice. Arithmetic on pairs takes either of these at no cost.
__device__ __forceinline__ uint2 broadcast_halves(uint32_t word) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, "
      "high}; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(word));
  return pairs;
}

// The first value in the low byte. Saturates. From sm_89 on.
__device__ __forceinline__ uint32_t pack_e4m3(float4 values) {
  uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
  return word;
}

// To two FP16 numbers. From sm_89 on.
__device__ __forceinline__ uint32_t unpack_e4m3(uint16_t codes) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  return halves;
}

// Keeps subnormal numbers.
template <class T>
__device__ __forceinline__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  if constexpr (std::is_same_v<T, __half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else if constexpr (kCompiledForSm75) {
    __trap();
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <class T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<T>(a, b, 0x80008000U);
}

// These two flush subnormal numbers to zero.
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

// Unlike fmaxf, it keeps a NaN.
__device__ __forceinline__ float larger_magnitude(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
  return larger;
#else
  return isnan(a) || fabsf(a) > fabsf(b) ? fabsf(a) : fabsf(b);
#endif
}

}  // namespace warpfuse::cuda::ptx
