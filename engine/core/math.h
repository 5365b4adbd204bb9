// Integer helpers for host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define WARPFUSE_HOST_DEVICE __host__ __device__ __forceinline__
// nvcc does not check a switch in device code for missing cases. So kernels dispatch through
// templates that the host compiler sees too, and this lets those call a device-only visitor.
#define WARPFUSE_DISPATCH _Pragma("nv_exec_check_disable")
#else
#define WARPFUSE_HOST_DEVICE inline
#define WARPFUSE_DISPATCH
#endif

namespace warpfuse {

template <class Int>
WARPFUSE_HOST_DEVICE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
WARPFUSE_HOST_DEVICE constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

// SplitMix64's step: a bijection whose every output bit depends on every input bit.
WARPFUSE_HOST_DEVICE constexpr uint64_t mix_bits(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

}  // namespace warpfuse
