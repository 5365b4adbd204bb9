// Q/K norm, RoPE and the append for one head of one row, by one warp.
#pragma once

#include "cuda/stages/epilogue.cuh"

namespace warpfuse::cuda {

template <class T>
__device__ __forceinline__ void norm_head(const NormHeadsOp& op, const Workspace& space, int index,
                                          const Row& row, int head) {
  constexpr int kPairsPerLane = kMaxHeadSize / 2 / 32;
  const int half = space.head_size / 2;
  const bool is_value = head >= space.heads + space.cache.kv_heads;
  const NormWeights& norm = head < space.heads ? op.query_norm : op.key_norm;
  const float2* raw = space.raw_heads + (static_cast<size_t>(index) * space.all_heads() + head) * half;

  float2 x[kPairsPerLane] = {};
  float2 gain[kPairsPerLane] = {};
  PairTarget target[kPairsPerLane] = {};
#pragma unroll
  for (int i = 0; i < kPairsPerLane; ++i) {
    const int pair = i * 32 + threadIdx.x % 32;
    if (pair >= half) break;
    x[i] = __ldcg(raw + pair);
    gain[i] = is_value ? float2{1, 1} : __ldg(reinterpret_cast<const float2*>(norm.gain) + pair);
    target[i] = head_target<T>(op.sink, space, index, row, head, pair);
  }

  float squares = 0;
#pragma unroll
  for (const float2& v : x) squares += fmaf(v.x, v.x, v.y * v.y);
  const float mean_square = sum_lanes(squares) / static_cast<float>(space.head_size);
  const float scale = is_value ? 1 : rsqrtf(mean_square + norm.epsilon);
#pragma unroll
  for (int i = 0; i < kPairsPerLane; ++i) {
    if (target[i].address == nullptr) break;
    store_rotated<T>(target[i], {x[i].x * scale * gain[i].x, x[i].y * scale * gain[i].y});
  }
}

}  // namespace warpfuse::cuda
