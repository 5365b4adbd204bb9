// One word of a GatherOp's output.
#pragma once

#include "cuda/ops.h"
#include "cuda/stages/handoff.cuh"

namespace warpfuse::cuda {

// A whole warp calls it.
template <class Handoff>
__device__ __forceinline__ void gather_word(const GatherOp& op, int row, int word,
                                            Handoff& handoff) {
  const size_t line = static_cast<size_t>(row) * op.words;
  const int2 halves = __ldg(op.sources + word);
  uint32_t words[2];
  handoff.receive(words, [&](int i) {
    return Source{op.input + line + (i == 0 ? halves.x : halves.y) / 2, true};
  });
  handoff.send(op.output + line + word,
               (words[0] >> halves.x % 2 * 16 & 0xffffU) | words[1] >> halves.y % 2 * 16 << 16);
}

}  // namespace warpfuse::cuda
