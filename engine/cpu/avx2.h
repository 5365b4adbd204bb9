// What the AVX2 kernels share. Only for x86-64.
#pragma once

#include <immintrin.h>

#include "cpu/kernels.h"

// Marks functions one by one. Under -mavx2 the linker could pick this file's copy of a shared
// inline function for the whole program, which would then need AVX2.
#define WARPFUSE_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace warpfuse::cpu::avx2 {

inline constexpr int kLanes = 8;

WARPFUSE_AVX2 inline __m256 splat(float value) { return _mm256_set1_ps(value); }

WARPFUSE_AVX2 inline __m256 load(const float* source) { return _mm256_loadu_ps(source); }

WARPFUSE_AVX2 inline __m256 load(const Half* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

WARPFUSE_AVX2 inline __m256 load(const BFloat16* source) {
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

WARPFUSE_AVX2 inline void store(__m256 values, float* target) { _mm256_storeu_ps(target, values); }

void multiply(const Product& product);

}  // namespace warpfuse::cpu::avx2
