// One block of weights times one band of rows: the step that every decode product is made of.
// Weights are the MMA's A operand and rows its B operand, so no row affects another.
#pragma once

#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/mma.cuh"

namespace warpfuse::cuda {

// 8 rows by 64 columns. Quarter q of half h has the 8 columns from 32h + 8q on.
struct BandOperand {
  ptx::Fragment half[2];
};

// Lane 4g + t holds pair g of a tile, for rows 2t and 2t + 1 of a band.
struct BandSums {
  float value[4];

  __device__ __forceinline__ float2 pair(int row) const { return {value[row], value[row + 2]}; }

  __device__ __forceinline__ void operator+=(const BandSums& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) value[i] += other.value[i];
  }

  __device__ __forceinline__ void add_scaled(const BandSums& other, float2 scales) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      value[i] = fmaf(other.value[i], i < 2 ? scales.x : scales.y, value[i]);
  }

  __device__ __forceinline__ void operator*=(float factor) {
#pragma unroll
    for (float& sum : value) sum *= factor;
  }
};

// Steps kFirst to kEnd of a block. It starts from zero, so that the MMAs of several blocks can
// overlap, and so that each group can have its scale.
template <class T, int kFirst, int kEnd>
__device__ __forceinline__ BandSums multiply(const ptx::Fragment (&weights)[kBlockSteps],
                                             const BandOperand& band) {
  BandSums sums = {{0, 0, 0, 0}};
#pragma unroll
  for (int step = kFirst; step < kEnd; ++step) {
    const auto& quarter = band.half[step / 2].quarter;
    ptx::mma<T>(sums.value, weights[step], quarter[step % 2 * 2], quarter[step % 2 * 2 + 1]);
  }
  return sums;
}

// `factors` has the same row eight times.
template <class T>
__device__ __forceinline__ void multiply_columns(ptx::Fragment (&weights)[kBlockSteps],
                                                 const BandOperand& factors) {
#pragma unroll
  for (int i = 0; i < 4 * kBlockSteps; ++i) {
    uint32_t& pair = weights[i / 4].quarter[i % 4];
    pair = ptx::multiply_pairs<T>(pair, factors.half[i / 8].quarter[i / 2 % 4]);
  }
}

// `part(warp)` is that warp's sum for a pair.
template <int kWarps, class Part>
__device__ __forceinline__ float2 add_warps(Part part) {
  float2 total = part(0);
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp)
    total = {total.x + part(warp).x, total.y + part(warp).y};
  return total;
}

}  // namespace warpfuse::cuda
