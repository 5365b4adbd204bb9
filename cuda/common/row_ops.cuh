// The ops that treat each row alone, for decode and prefill alike.
#pragma once

#include "cuda/common/dequantize.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/reduce.cuh"

namespace warpfuse::cuda {

// Four columns of the embedding. It reads the packed layout, so a tied head needs no second copy.
template <class T, unsigned kStored>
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
  const auto weight = [&](int i) {
    if constexpr (kStored != 0) {
      if (is_stored_type(table.layout.type)) return stored_weight(table, token, column + i);
    }
    return table.dequantize(token, column + i);
  };
  const float4 factors = *reinterpret_cast<const float4*>(op.column_factors + column);
  return float4{weight(0), weight(1), weight(2), weight(3)} * factors;
}

template <class T, unsigned kStored, class Handoff>
__device__ __forceinline__ void embed_quad(const EmbedOp& op, const Row& row, int column,
                                           Handoff& handoff) {
  const int token = min(row.token < 0 ? op.slot_tokens[~row.token] : row.token, op.last_token);
  float4 at = {0, 0, 0, 0};
  if (op.positions != nullptr) {
    at = *reinterpret_cast<const float4*>(op.positions +
                                          widening_multiply(row.position, op.pitch()) + column);
  }
  const float4 word = look_up<T, kStored>(op, token, column);
  handoff.send(op.output + widening_multiply(row.residual, op.pitch()) + column,
               at + op.scale * word);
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

// The norm, RoPE and the append for one head of row `index`, by one warp. A lane takes a pair of
// each head chunk.
template <class T, int kMostChunks, class Handoff>
__device__ __forceinline__ void norm_head(const NormHeadsOp& op, int index, const Row& row,
                                          int head, Handoff& handoff) {
  const CacheLayout& layout = op.target.layout;
  const int key_head = head - op.target.first_key;
  const HeadNorm& norm = op.norms[key_head < 0 ? 0 : key_head < layout.kv_heads ? 1 : 2];
  const size_t start =
      widening_multiply(index, op.pitch) + head * op.target.head_size + 2 * lane_index();
  const int own_elements = op.target.head_size - 2 * lane_index();
  const auto exists = [&](int chunk) { return chunk * kBlockColumns < own_elements; };
  T* const output = static_cast<T*>(op.output) + start;

  // Load what does not depend on the op before, and then wait for that
  const HeadPair<T> first_pair(op.target, head, lane_index());
  const int page = op.target.tables.page(row.slot, row.position / kPageTokens);
  float2 gain[kMostChunks], cos_sin[kMostChunks], x[kMostChunks];
#pragma unroll
  for (int i = 0; i < kMostChunks; ++i) {
    const auto* gains = reinterpret_cast<const float2*>(norm.gain) + lane_index() + 32 * i;
    gain[i] = ptx::load_constant_if(norm.gain != nullptr && exists(i), gains, {1, 1});
    cos_sin[i] = first_pair.cos_sin(op.target, row.position, 32 * i);
  }
  handoff.receive(x,
                  [&](int i) { return Source{op.input + start + i * kBlockColumns, exists(i)}; });

  if (head >= op.first_gate && key_head < 0) {
#pragma unroll
    for (int i = 0; i < kMostChunks; ++i) {
      if (!exists(i)) break;
      handoff.send(output + i * kBlockColumns,
                   make_pair<T>(gate_by_sigmoid<T>(1, x[i].x), gate_by_sigmoid<T>(1, x[i].y)));
    }
    return;
  }

  float squares = 0;
#pragma unroll
  for (const float2& v : x) squares += fmaf(v.x, v.x, v.y * v.y);
  const float scale = rsqrtf(sum_lanes(squares) * norm.inverse_size + norm.epsilon);
  auto* const cached = static_cast<std::byte*>(first_pair.place(layout, page, row.position));
#pragma unroll
  for (int i = 0; i < kMostChunks; ++i) {
    if (!exists(i)) break;
    const int offset = cached == nullptr ? 0 : i * kChunkElements * layout.element_bytes(sizeof(T));
    rotate_and_append<T>({output + i * kBlockColumns, cached + offset, cos_sin[i]},
                         {x[i].x * scale * gain[i].x, x[i].y * scale * gain[i].y}, layout.fp8,
                         handoff);
  }
}

}  // namespace warpfuse::cuda
