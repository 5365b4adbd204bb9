// A warp's 16 rows of a wide product, as wgmma and a row of MMAs both leave them. Accumulator i is
// of the lane's row `i / 2 % 2`.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/stages/element.cuh"

namespace warpfuse::cuda {

__device__ __forceinline__ int own_row(int half) {
  return warp_index() * kBlockRows + half * 8 + lane_index() / 4;
}

__device__ __forceinline__ int own_column(int index) {
  return index / 4 * 8 + lane_index() % 4 * 2 + index % 2;
}

// Into the A operands of the next product.
template <class T, int kCount>
__device__ __forceinline__ void narrow(const float (&sums)[kCount],
                                       ptx::Fragment (&operands)[kCount / 8]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i)
    operands[i / 4].quarter[i % 4] = pack_pair<T>(sums[2 * i], sums[2 * i + 1]);
}

// `size` is a multiple of 8.
template <class T, int kCount>
__device__ __forceinline__ void store_row(T* to, int size, const float (&sums)[kCount], int half,
                                          float factor) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float* pair = sums + i + 2 * half;
    if (2 * i < size) store_pair(to + own_column(i), pair[0] * factor, pair[1] * factor);
  }
}

}  // namespace warpfuse::cuda
