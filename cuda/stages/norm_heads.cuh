// Q/K norm, RoPE and the append for one head of one row, by one warp.
#pragma once

#include "cuda/stages/epilogue.cuh"
#include "cuda/stages/reduce.cuh"

namespace warpfuse::cuda {

template <class T, class Handoff>
__device__ __forceinline__ void norm_head(const NormHeadsOp& op, const Workspace& space, int index,
                                          const Row& row, int head, Handoff& handoff) {
  constexpr int kLanePairs = kMaxHeadSize / 2 / 32;
  const bool is_value = head >= space.heads + space.cache.kv_heads;
  const NormWeights& norm = head < space.heads ? op.query_norm : op.key_norm;
  const size_t start = static_cast<size_t>(index) * space.heads_pitch + head * space.head_size;
  const auto element = [](int i) { return 2 * (i * 32 + lane_index()); };

  float2 gain[kLanePairs];
  PairTarget target[kLanePairs];
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    const int at = min(element(i), space.head_size - 2);
    gain[i] = is_value ? float2{1, 1} : __ldg(reinterpret_cast<const float2*>(norm.gain + at));
    target[i] = HeadPair<T>(op.sink, space, head, at / 2)
                    .target(space, row, static_cast<T*>(op.output) + start + at);
  }
  float2 x[kLanePairs];
  handoff.receive(x, [&](int i) {
    return Source{op.input + start + element(i), element(i) < space.head_size};
  });

  float squares = 0;
#pragma unroll
  for (const float2& v : x) squares += fmaf(v.x, v.x, v.y * v.y);
  const float mean_square = __fdividef(sum_lanes(squares), static_cast<float>(space.head_size));
  const float scale = is_value ? 1 : rsqrtf(mean_square + norm.epsilon);
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    if (element(i) >= space.head_size) break;
    rotate_and_append<T>(target[i], {x[i].x * scale * gain[i].x, x[i].y * scale * gain[i].y},
                         space.cache, handoff);
  }
}

}  // namespace warpfuse::cuda
