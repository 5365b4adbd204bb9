// The ops that treat each row alone, for decode and prefill alike.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/reduce.cuh"

namespace warpfuse::cuda {

// Four columns of the embedding. It reads the packed layout, so a tied head needs no second copy.
template <class T>
__device__ __forceinline__ float4 look_up(const EmbedOp& op, int token, int column) {
  const PackedMatrix& table = op.tokens;
  if (table.layout.type == QuantType::kNone) {
    struct alignas(4 * sizeof(T)) Elements {
      T x, y, z, w;
    };
    const auto quad = *reinterpret_cast<const Elements*>(
        static_cast<const T*>(table.data) + index_in_matrix(token, column, table.blocks));
    return {quad.x, quad.y, quad.z, quad.w};
  }
  __builtin_assume(column % 4 == 0);
  const auto weight = [&](int i) { return table.dequantize(token, column + i); };
  const float4 factors = *reinterpret_cast<const float4*>(op.column_factors + column);
  return {weight(0) * factors.x, weight(1) * factors.y, weight(2) * factors.z,
          weight(3) * factors.w};
}

template <class T, class Handoff>
__device__ __forceinline__ void embed_quad(const EmbedOp& op, const Row& row, int column,
                                           Handoff& handoff) {
  const int token = row.token == kSampledToken ? op.sampled_tokens[row.slot] : row.token;
  float4 at = {0, 0, 0, 0};
  if (op.positions != nullptr) {
    at = *reinterpret_cast<const float4*>(op.positions +
                                          widening_multiply(row.position, op.pitch()) + column);
  }
  const float4 word = look_up<T>(op, token, column);
  handoff.send(op.output + widening_multiply(row.residual, op.pitch()) + column,
               float4{at.x + word.x, at.y + word.y, at.z + word.z, at.w + word.w});
}

// One word of a GatherOp's output. A whole warp calls it.
template <class Handoff>
__device__ __forceinline__ void gather_word(const GatherOp& op, int row, int word,
                                            Handoff& handoff) {
  const size_t start = widening_multiply(row, op.words);
  const int2 halves = __ldg(op.sources + word);
  uint32_t words[2];
  handoff.receive(words, [&](int i) {
    return Source{op.input + start + (i == 0 ? halves.x : halves.y) / 2, true};
  });
  handoff.send(op.output + start + word,
               (words[0] >> halves.x % 2 * 16 & 0xffffU) | words[1] >> halves.y % 2 * 16 << 16);
}

// Q/K norm, RoPE and the append for one head of row `index`, by one warp.
template <class T, class Handoff>
__device__ __forceinline__ void norm_head(const NormHeadsOp& op, int index, const Row& row,
                                          int head, Handoff& handoff) {
  constexpr int kLanePairs = kMaxHeadSize / 2 / 32;
  const int size = op.target.head_size;
  const bool is_value = head >= op.target.first_key + op.target.layout.kv_heads;
  const NormWeights& norm = head < op.target.first_key ? op.query_norm : op.key_norm;
  const size_t start = widening_multiply(index, op.pitch) + head * size;
  const auto element = [](int i) { return 2 * (i * 32 + lane_index()); };

  // Load what does not depend on the op before, and then wait for that
  float2 gain[kLanePairs];
  PairTarget target[kLanePairs];
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    const int at = min(element(i), size - 2);
    gain[i] = is_value ? float2{1, 1} : __ldg(reinterpret_cast<const float2*>(norm.gain + at));
    target[i] = HeadPair<T>(op.target, head, at / 2)
                    .for_row(op.target, row, static_cast<T*>(op.output) + start + at);
  }
  float2 x[kLanePairs];
  handoff.receive(x,
                  [&](int i) { return Source{op.input + start + element(i), element(i) < size}; });

  // RMSNorm, which a value head passes unchanged
  float squares = 0;
#pragma unroll
  for (const float2& v : x) squares += fmaf(v.x, v.x, v.y * v.y);
  const float mean_square = __fdividef(sum_lanes(squares), static_cast<float>(size));
  const float scale = is_value ? 1 : rsqrtf(mean_square + norm.epsilon);
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    if (element(i) >= size) break;
    rotate_and_append<T>(target[i], {x[i].x * scale * gain[i].x, x[i].y * scale * gain[i].y},
                         op.target.layout.fp8, handoff);
  }
}

}  // namespace warpfuse::cuda
