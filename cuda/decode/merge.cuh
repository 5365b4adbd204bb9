// Joining attention's splits, in their order. A thread takes a pair of one row's output.
#pragma once

#include "cuda/attention/tile.cuh"
#include "cuda/decode/worker.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/stages/handoff.cuh"

namespace warpfuse::cuda {

__device__ __forceinline__ SplitPair* split_pairs(const AttentionOp& op, const Workspace& space,
                                                  int row, int split) {
  return op.splits +
         static_cast<size_t>(row * space.splits_per_row + split) * (space.attended_pitch / 2);
}

// Softmax over the union of the parts' keys. A part without keys has the maximum kNoScore.
template <int kParts>
__device__ __forceinline__ SplitPair join(const SplitPair (&parts)[kParts]) {
  SplitPair total = {0, 0, parts[0].maximum, 0};
#pragma unroll
  for (const SplitPair& part : parts) total.maximum = fmaxf(total.maximum, part.maximum);
#pragma unroll
  for (const SplitPair& part : parts) {
    const float weight = ptx::fast_exp2(part.maximum - total.maximum);
    total.first = fmaf(weight, part.first, total.first);
    total.second = fmaf(weight, part.second, total.second);
    total.sum = fmaf(weight, part.sum, total.sum);
  }
  return total;
}

template <class T, class Worker>
__device__ __forceinline__ void merge_pair(Worker& worker, const AttentionOp& op, int row,
                                           int pair) {
  const Workspace& space = worker.space;
  const SplitRange splits = SplitRange::of(decode_shared().rows[row], op.window);
  const int pitch = space.attended_pitch / 2;
  const bool padding = 2 * pair >= space.heads * space.head_size;
  uint32_t* output = static_cast<uint32_t*>(op.output) + row * pitch + pair;

  SplitPair total = {0, 0, kNoScore, 0};
#pragma unroll 1
  for (int start = splits.first; start <= splits.last; start += kJoinedSplits) {
    SplitPair* from = split_pairs(op, space, row, start) + pair;
    const int count = padding ? 0 : splits.last + 1 - start;
    SplitPair received[kJoinedSplits];
    worker.handoff.receive(received, [&](int i) { return Source{from + i * pitch, i < count}; });
    SplitPair parts[1 + kJoinedSplits] = {total};
#pragma unroll
    for (int i = 0; i < kJoinedSplits; ++i) {
      parts[1 + i] = received[i];
      if (i >= count) parts[1 + i].maximum = kNoScore;
    }
    total = join(parts);
    if (start + kJoinedSplits > splits.last) {
      const float scale = padding ? 0 : __fdividef(1, total.sum);
      worker.handoff.send(output, pack_pair<T>(total.first * scale, total.second * scale));
    }
#pragma unroll
    for (int i = 0; i < kJoinedSplits; ++i) {
      if (i < count) worker.handoff.discard(from + i * pitch);
    }
  }
}

template <class T, class Worker>
__device__ __forceinline__ void run_merge(Worker& worker, const AttentionOp& op) {
  for_each_item(worker, worker.space.attended_pitch / 2,
                [&](int row, int pair) { merge_pair<T>(worker, op, row, pair); });
}

}  // namespace warpfuse::cuda
