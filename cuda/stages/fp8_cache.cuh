// Into and out of a cache in FP8. Attention's products take 16 bits, so codes are widened first.
#pragma once

#include "cuda/ptx/global.cuh"
#include "cuda/stages/unpack.cuh"

namespace warpfuse::cuda {

// The codes of two 16-bit values.
template <class T>
__device__ __forceinline__ uint16_t narrow_pair(uint32_t pair) {
  const auto [first, second] = unpack_pair<T>(pair);
#if __CUDA_ARCH__ >= 890
  return ptx::pack_e4m3({first, second, 0, 0});
#else
  return float_to_e4m3(first) | float_to_e4m3(second) << 8;
#endif
}

// The 16-bit values of eight codes.
template <class T>
__device__ __forceinline__ uint4 widen_codes(uint2 codes) {
  using Unpack = Unpacker<T, Codes::kFp8>;
  const uint32_t words[2] = {codes.x, codes.y};
  const ptx::Fragment levels = Unpack({}).levels(words);
  const auto value = [&](int quarter) {
    constexpr float kFactor = Unpack::kDivisor;
    if constexpr (kFactor == 1) return levels.quarter[quarter];
    return ptx::multiply_pairs<T>(levels.quarter[quarter], pack_pair<T>(kFactor, kFactor));
  };
  return {value(0), value(2), value(1), value(3)};
}

// Puts a pair in its place in a cache of either kind.
template <class T>
__device__ __forceinline__ void append_pair_if(bool wanted, bool fp8, void* to, Pair<T> pair) {
  if constexpr (sizeof(T) == 2) {
    if (fp8) return ptx::store_if(wanted, to, narrow_pair<T>(pair));
  }
  ptx::store_if(wanted, to, pair);
}

}  // namespace warpfuse::cuda
