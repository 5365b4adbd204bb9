// The finisher warp. It adds up the workers' sums and runs every Linear's epilogue, a pair to a
// lane, while the workers already prepare the next op.
#pragma once

#include "cuda/decode/for_each_op.cuh"
#include "cuda/decode/product.cuh"
#include "cuda/decode/solo/mailbox.cuh"
#include "cuda/stages/epilogue.cuh"

namespace warpfuse::cuda {

// The workers and the finisher meet once to claim the mailboxes, then once for each group of tiles.
// A meeting's parity picks the buffer of sums, so the workers never wait for an epilogue.
template <class T>
__device__ __forceinline__ void finish_linear(const LinearOp& op, const Workspace& space, Turn turn,
                                              int& buffer) {
  const DecodeShared& shared = decode_shared();
  Mailbox handoff;
  for (int first = turn.rank; first < op.matrix.tiles; first += kGroupTiles * turn.ctas) {
    // Spare lanes repeat the last tile, so that the warp sends as a whole.
    const int tile =
        min(lane_index() / kTilePairs, group_size<kGroupTiles>(first, op.matrix, turn) - 1);
    const int pair = lane_index() % kTilePairs;
    const PairEpilogue<T> epilogue(op, space, (first + tile * turn.ctas) * kTilePairs + pair);
    const PairTarget target = epilogue.prepare(0, shared.rows[0], handoff);
    const auto part = [&](int warp) {
      return shared.work.solo_sums[buffer][warp][tile * kTilePairs + pair];
    };
    meet(buffer);
    epilogue.finish(target, add_warps<kWorkerWarps>(part), handoff);
    buffer ^= 1;
  }
}

template <class T>
__device__ __forceinline__ void run_finisher(const DecodeArguments& arguments, const Op* ops) {
  int buffer = kFirstSumsBuffer;
  for_each_op(ops, arguments.op_count, [&](const Op& op, Turn turn) {
    if (op.kind == OpKind::kLinear) finish_linear<T>(op.linear, arguments.space, turn, buffer);
  });
}

}  // namespace warpfuse::cuda
