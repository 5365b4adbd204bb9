// How a lone warp goes through the ops, at its own pace.
#pragma once

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

// Calls `visit(op, turn)`, with the next op already on its way into registers.
template <class Visitor>
__device__ __forceinline__ void for_each_op(const Op* ops, int count, Visitor visit) {
  Op next = ops[0];
#pragma unroll 1
  for (int index = 0; index < count; ++index) {
    const Op op = next;
    next = ops[min(index + 1, count - 1)];
    visit(op, Turn::of(blockIdx.x, gridDim.x, op.first_cta));
  }
}

}  // namespace warpfuse::cuda
