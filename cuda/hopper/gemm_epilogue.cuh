// A Linear's epilogue, straight from a warp's accumulators: one tile of outputs by many rows.
#pragma once

#include "cuda/prefill/prefill.h"
#include "cuda/stages/epilogue.cuh"

namespace warpfuse::cuda {

// For a row that may lie past the end.
struct SettledIf : Settled {
  bool wanted;

  template <class Value>
  __device__ __forceinline__ void send(void* to, Value value) const {
    ptx::store_if(wanted, to, value);
  }
};

// A lane has one pair, for two rows of every eight. It takes kRowsAtOnce of them with no branch, so
// that they overlap. Then it moves the remaining sums down, since a loop cannot index registers.
template <class T, Finish kFinish, Activation kActivation, int kCount>
__device__ __forceinline__ void finish_rows(float (&sums)[kCount], const LinearOp& op,
                                            const Workspace& space, const Pass& pass, int tile,
                                            int first_row) {
  constexpr int kRowsAtOnce = 16;
  const PairEpilogue<T> epilogue(op, space, tile * kTilePairs + lane_index() / 4, kFinish,
                                 kActivation);
  const int end = min(first_row + 2 * kCount, pass.row_count);
#pragma unroll 1
  for (int start = first_row + lane_index() % 4 * 2; start < end; start += 4 * kRowsAtOnce) {
    const auto row_of = [&](int i) { return start + i / 2 * 8 + i % 2; };
    PairTarget targets[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int row = min(row_of(i), end - 1);
      Settled handoff;
      targets[i] = epilogue.prepare(row, pass.rows[row], handoff);
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int at = i / 2 * 4 + i % 2;
      SettledIf handoff{{}, row_of(i) < end};
      if (!handoff.wanted) targets[i].other = nullptr;
      epilogue.finish(targets[i], {sums[at], sums[at + 2]}, handoff);
    }
#pragma unroll
    for (int i = 2 * kRowsAtOnce; i < kCount; ++i) sums[i - 2 * kRowsAtOnce] = sums[i];
  }
}

// Calls `visit.operator()<kFinish, kActivation>()`.
template <class Visitor>
__device__ __forceinline__ void with_finish(const LinearOp& op, Visitor visit) {
  using enum Finish;
  using enum Activation;
  const auto with_activation = [&]<Finish kFinish>() {
    if (op.activation == kSilu) return visit.template operator()<kFinish, kSilu>();
    if (op.activation == kGeluTanh) return visit.template operator()<kFinish, kGeluTanh>();
    visit.template operator()<kFinish, kGeluErf>();
  };
  if (op.finish == kActivateGated) return with_activation.template operator()<kActivateGated>();
  if (op.finish == kActivate) return with_activation.template operator()<kActivate>();
  if (op.finish == kAddToResidual) return visit.template operator()<kAddToResidual, kSilu>();
  if (op.finish == kAppendHeads) return visit.template operator()<kAppendHeads, kSilu>();
  visit.template operator()<kStore, kSilu>();
}

}  // namespace warpfuse::cuda
