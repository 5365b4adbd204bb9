// The Embed stage for four columns of one row.
#pragma once

#include "cuda/ops.h"

namespace warpfuse::cuda {

// Reads the packed layout, so a tied head needs no second copy.
template <class T>
__device__ __forceinline__ float4 look_up(const EmbedOp& op, int token, int column) {
  const PackedMatrix& table = op.tokens;
  if (table.layout.codes == Codes::kNone) {
    struct alignas(4 * sizeof(T)) Quad {
      T x, y, z, w;
    };
    const Quad quad = *reinterpret_cast<const Quad*>(static_cast<const T*>(table.data) +
                                                     index_in_matrix(token, column, table.blocks));
    return {quad.x, quad.y, quad.z, quad.w};
  }
  __builtin_assume(column % 4 == 0);
  const auto weight = [&](int i) { return table.dequantize(token, column + i); };
  const float4 factors = *reinterpret_cast<const float4*>(op.column_factors + column);
  return {weight(0) * factors.x, weight(1) * factors.y, weight(2) * factors.z,
          weight(3) * factors.w};
}

template <class T, class Handoff>
__device__ __forceinline__ void embed_quad(const EmbedOp& op, const Workspace& space,
                                           const Row& row, int column, Handoff& handoff) {
  const int token = row.token == kSampledToken ? space.sampled_tokens[row.slot] : row.token;
  float4 at = {0, 0, 0, 0};
  if (op.positions != nullptr) {
    at = *reinterpret_cast<const float4*>(
        op.positions + static_cast<size_t>(row.position) * space.hidden_pitch + column);
  }
  const float4 word = look_up<T>(op, token, column);
  handoff.send(op.output + static_cast<size_t>(row.residual) * space.hidden_pitch + column,
               float4{at.x + word.x, at.y + word.y, at.z + word.z, at.w + word.w});
}

}  // namespace warpfuse::cuda
