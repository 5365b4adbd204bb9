// One block of weights times one band of rows: the step that every decode product is made of.
// Weights are the MMA's A operand and rows its B operand, so no row affects another.
#pragma once

#include "cuda/ptx/mma.cuh"

namespace warpfuse::cuda {

struct BlockWeights {
  ptx::Fragment step[kBlockColumns / 16];

  __device__ __forceinline__ static BlockWeights load(uint32_t block) {
    return {ptx::load_fragment(block, 0), ptx::load_fragment(block, 1),
            ptx::load_fragment(block, 2), ptx::load_fragment(block, 3)};
  }
};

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
};

// Starts from zero, so that the MMAs of several blocks can overlap.
template <class T>
__device__ __forceinline__ BandSums multiply(const BlockWeights& weights, const BandOperand& band) {
  BandSums sums = {{0, 0, 0, 0}};
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const auto& quarter = band.half[step / 2].quarter;
    ptx::mma<T>(sums.value, weights.step[step], quarter[step % 2 * 2], quarter[step % 2 * 2 + 1]);
  }
  return sums;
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
