// Split-KV attention, in two steps. Work items attend to the splits, and then each pair of outputs
// merges its splits, in their order.
#pragma once

#include "cuda/decode/split_attention.cuh"

namespace warpfuse::cuda {

// Softmax over the union of the parts' keys. A part without keys has the maximum kNoScore.
template <int kParts>
__device__ __forceinline__ SplitPair merge(const SplitPair (&parts)[kParts]) {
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

template <class T, unsigned kFeatures, class Worker>
__device__ __forceinline__ void attend_to_splits(Worker& worker, const AttentionOp& op) {
  bool first_item = true;
  for_each_attention_item(op, worker.rows, worker.row_count, worker.cta,
                          [&](const AttentionItem& item) WARPFUSE_INLINE {
                            if (!first_item) WorkerBarrier::sync();
                            first_item = false;
                            SplitAttention<T, kFeatures, Worker>(worker, op, item).run();
                          });
}

// One pair of the output of row `index`, by one thread.
template <class T, unsigned kFeatures, class Handoff>
__device__ __forceinline__ void merge_splits(const AttentionOp& op, int index, const Row& row,
                                             int pair, Handoff& handoff) {
  const SplitRange splits = SplitRange::of(row, op.window);
  const int pitch = op.output_pitch / 2;
  const bool padding = 2 * pair >= op.heads * op.head_size;
  uint32_t* output = static_cast<uint32_t*>(op.output) + index * pitch + pair;

  const bool gated = (kFeatures & kOutputGate) != 0 && op.first_gate > 0;
  const Source gates{
      static_cast<const T*>(op.queries) + index * op.query_pitch + op.first_gate + 2 * pair,
      gated && !padding};
  uint32_t gate[1];
  if (gated) handoff.peek(gate, gates);

  // A sink is a split of one key, whose value is zero
  SplitPair total = {0, 0, kNoScore, 0};
  if ((kFeatures & kSinks) != 0 && op.sinks != nullptr) total = {0, 0, __ldg(op.sinks + pair), 1};
#pragma unroll 1
  for (int start = splits.first; start <= splits.last; start += kMergedSplits) {
    SplitPair* from = split_pairs(op, index, row, start) + pair;
    const int count = padding ? 0 : splits.last + 1 - start;
    SplitPair received[kMergedSplits];
    handoff.receive(received, [&](int i) { return Source{from + i * pitch, i < count}; });
    SplitPair parts[1 + kMergedSplits] = {total};
#pragma unroll
    for (int i = 0; i < kMergedSplits; ++i) {
      parts[1 + i] = received[i];
      if (i >= count) parts[1 + i].maximum = kNoScore;
    }
    total = merge(parts);

    // The result goes first, since the next op waits for it
    if (start + kMergedSplits > splits.last) {
      const float scale = padding ? 0 : __fdividef(op.value_scale, total.sum);
      float2 result = {total.first * scale, total.second * scale};
      if (gated) {
        handoff.confirm(gate, gates);
        const float2 factors = unpack_pair<T>(gate[0]);
        result = {result.x * factors.x, result.y * factors.y};
      }
      handoff.send(output, pack_pair<T>(result.x, result.y));
    }
#pragma unroll
    for (int i = 0; i < kMergedSplits; ++i) {
      if (i < count) handoff.discard(from + i * pitch);
    }
  }
}

template <class T, unsigned kFeatures, class Worker>
__device__ __forceinline__ void run_op(Worker& worker, const AttentionOp& op) {
  attend_to_splits<T, kFeatures>(worker, op);
  if constexpr (!decltype(worker.handoff)::kPolls) {
    worker.handoff.arrive();
    worker.handoff.wait();
  }
  for_each_item(worker, op.output_pitch / 2, [&](int row, int pair) {
    merge_splits<T, kFeatures>(op, row, worker.rows[row], pair, worker.handoff);
  });
}

}  // namespace warpfuse::cuda
