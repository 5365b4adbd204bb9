// The Embed stage for one row.
#pragma once

#include "cuda/ops.h"

namespace warpfuse::cuda {

// Reads the packed layout, so a tied head needs no second copy.
template <class T, int kThreads, class Handoff>
__device__ __forceinline__ void embed_row(const EmbedOp& op, const Workspace& space, const Row& row,
                                          Handoff& handoff) {
  const int token = row.token == kSampledToken ? space.sampled_tokens[row.slot] : row.token;
  const auto* table = static_cast<const T*>(op.tokens.data);
  float* residual = op.output + static_cast<size_t>(row.residual) * space.hidden_pitch;
  for (int column = threadIdx.x * 4; column < space.hidden_pitch; column += kThreads * 4) {
    struct alignas(4 * sizeof(T)) Quad {
      T element[4];
    };
    const Quad quad =
        *reinterpret_cast<const Quad*>(table + index_in_matrix(token, column, op.tokens.blocks));
    float4 sum = {};
    if (op.positions != nullptr) {
      sum = *reinterpret_cast<const float4*>(
          op.positions + static_cast<size_t>(row.position) * space.hidden_pitch + column);
    }
    sum.x += static_cast<float>(quad.element[0]);
    sum.y += static_cast<float>(quad.element[1]);
    sum.z += static_cast<float>(quad.element[2]);
    sum.w += static_cast<float>(quad.element[3]);
    handoff.send(residual + column, sum);
  }
}

}  // namespace warpfuse::cuda
