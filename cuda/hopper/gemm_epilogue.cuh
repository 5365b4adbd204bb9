// A Linear's epilogue, straight from a warp's accumulators: one tile of outputs by many rows.
#pragma once

#include "cuda/prefill/prefill.h"
#include "cuda/stages/epilogue.cuh"

namespace warpfuse::cuda {

// A lane has one pair, for two rows of every eight. It takes kRowsAtOnce of them, whose loads
// overlap, and moves the remaining sums down, since a loop cannot index registers.
template <class T, Finish kFinish, int kCount>
__device__ __forceinline__ void finish_rows(float (&sums)[kCount], const LinearOp& op,
                                            const Workspace& space, const Pass& pass, int tile,
                                            int first_row) {
  constexpr int kRowsAtOnce = kFinish == Finish::kAppendHeads ? 8 : 16;
  Settled handoff;
  const PairEpilogue<T> epilogue(op, space, tile * kTilePairs + lane_index() / 4, kFinish);
  const int end = min(first_row + 2 * kCount, pass.row_count);
#pragma unroll 1
  for (int start = first_row + lane_index() % 4 * 2; start < end; start += 4 * kRowsAtOnce) {
    const auto row_of = [&](int i) { return start + i / 2 * 8 + i % 2; };
    PairTarget targets[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int row = min(row_of(i), end - 1);
      targets[i] = epilogue.prepare(row, pass.rows[row], handoff);
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int at = i / 2 * 4 + i % 2;
      if (row_of(i) < end) epilogue.finish(targets[i], {sums[at], sums[at + 2]}, handoff);
    }
#pragma unroll
    for (int i = 2 * kRowsAtOnce; i < kCount; ++i) sums[i - 2 * kRowsAtOnce] = sums[i];
  }
}

template <class Visitor>
__device__ __forceinline__ void with_finish(Finish finish, Visitor visit) {
  using enum Finish;
  if (finish == kActivateGated) return visit.template operator()<kActivateGated>();
  if (finish == kAddToResidual) return visit.template operator()<kAddToResidual>();
  if (finish == kAppendHeads) return visit.template operator()<kAppendHeads>();
  if (finish == kActivate) return visit.template operator()<kActivate>();
  visit.template operator()<kStore>();
}

}  // namespace warpfuse::cuda
