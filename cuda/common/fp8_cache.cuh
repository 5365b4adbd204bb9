// Into and out of a cache in FP8. Attention's products take 16 bits, so codes are dequantised
// first. Infinities saturate, but a NaN stays one, so that it reaches the logits.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/common/ptx/global.cuh"
#include "cuda/common/ptx/math.cuh"
#include "quant/format.h"

namespace warpfuse::cuda {

// The codes of two 16-bit values.
template <class T>
__device__ __forceinline__ uint16_t quantize_e4m3x2(uint32_t pair) {
  const auto [first, second] = unpack_pair<T>(pair);
#if __CUDA_ARCH__ >= 890
  return ptx::pack_e4m3({first, second, 0, 0});
#else
  const auto code = [](float value) { return isnan(value) ? 0x7f : float_to_e4m3(value); };
  return code(first) | code(second) << 8;
#endif
}

template <class T>
__device__ __forceinline__ uint32_t dequantize_e4m3x2(uint16_t codes) {
#if __CUDA_ARCH__ >= 890
  const uint32_t halves = ptx::unpack_e4m3(codes);
#else
  // With a zero above its exponent, a code is an FP16 number that is 256 times too small. With a
  // one, the NaN code is a NaN.
  const uint32_t bits = ptx::permute(codes, 0x9180) << 7 & 0xbf80bf80U;
  const uint32_t halves = ptx::multiply_pairs<__half>(bits | (bits + 0x00800080U & 0x40004000U),
                                                      pack_pair<__half>(256, 256));
#endif
  if constexpr (std::is_same_v<T, __half>) return halves;
  const auto [first, second] = unpack_pair<__half>(halves);
  return pack_pair<T>(first, second);
}

// The values of eight codes.
template <class T>
__device__ __forceinline__ uint4 dequantize_e4m3x8(uint2 codes) {
  return {dequantize_e4m3x2<T>(codes.x), dequantize_e4m3x2<T>(codes.x >> 16),
          dequantize_e4m3x2<T>(codes.y), dequantize_e4m3x2<T>(codes.y >> 16)};
}

// Puts a pair in its place in a cache of either kind.
template <class T>
__device__ __forceinline__ void append_pair_if(bool wanted, bool fp8, void* to, Pair<T> pair) {
  if constexpr (sizeof(T) == 2) {
    if (fp8) return ptx::store_if(wanted, to, quantize_e4m3x2<T>(pair));
  }
  ptx::store_if(wanted, to, pair);
}

}  // namespace warpfuse::cuda
