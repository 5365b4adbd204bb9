// One work item of decode's attention: some query heads against a split of their KV head.
//
// Each warp scores its own 16 tokens of every page, and takes their softmax by itself. Then the
// warps exchange those probabilities, and each makes 8 columns of every head chunk from all the
// tokens. So no register holds more than a chunk, whatever the size of the heads.
#pragma once

#include "cuda/attention/warp_attention.cuh"
#include "cuda/common/fp8_cache.cuh"
#include "cuda/common/handoff.cuh"
#include "cuda/decode/features.h"
#include "cuda/decode/worker.cuh"

namespace warpfuse::cuda {

// Where row `index` keeps the results of one split.
__device__ __forceinline__ SplitPair* split_pairs(const AttentionOp& op, int index, const Row& row,
                                                  int split) {
  const int first = op.window_splits == 0
                        ? row.first_split
                        : index * op.window_splits - SplitRange::of(row, op.window).first;
  return op.splits + static_cast<size_t>(first + split) * (op.output_pitch / 2);
}

template <class T, unsigned kFeatures, class Worker>
class SplitAttention {
 public:
  __device__ __forceinline__ SplitAttention(Worker& worker, const AttentionOp& op,
                                            const AttentionItem& item)
      : worker_(worker),
        op_(op),
        item_(item),
        row_(worker.rows[item.row]),
        start_(item.first_page * kPageTokens),
        last_(min(row_.position, (item.last_page + 1) * kPageTokens - 1)) {}

  __device__ __forceinline__ void run() const {
    stage_inputs();
    WorkerBarrier::sync();
    Scores scores[kSplitPages] = {};
    score(scores);
    share_probabilities(scores);
    WorkerBarrier::sync();
    add_values();
  }

 private:
  using Scores = float[2][4];  // of one block, as two accumulators. Lane 4g + t has head g
  static constexpr int kMostChunks = most_head_chunks(kFeatures);
  static_assert(kItemHeads == kWorkerWarps && kSplitPages == 2);

  __device__ __forceinline__ static DecodeShared::Attention& shared() {
    return decode_shared().work.attention;
  }
  __device__ __forceinline__ int chunks() const {
    return kMostChunks == 1 ? 1 : op_.layout.head_chunks;
  }
  __device__ __forceinline__ bool in_fp8() const {
    return (kFeatures & kFp8Cache) != 0 && op_.layout.fp8;
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_chunk(Visitor visit) const {
#pragma unroll(kMostChunks <= 2 ? kMostChunks : 1)
    for (int chunk = 0; chunk < kMostChunks; ++chunk) {
      if (chunk > 0 && chunk >= chunks()) break;
      visit(chunk);
    }
  }

  // Calls `visit(page, buffer)` for the next head chunk of each of the split's pages.
  template <class Visitor>
  __device__ __forceinline__ void for_each_page(Visitor visit) const {
#pragma unroll
    for (int page = 0; page < kSplitPages; ++page) {
      if (page > 0 && item_.first_page + page > item_.last_page) break;
      visit(page, worker_.ring.acquire());
      worker_.ring.release();
    }
  }

  // Where the lane's pair lies within a swizzled row of a block, in bytes.
  __device__ __forceinline__ static int own_pair_offset(int row) {
    return 2 * index_in_block(row % 8, 2 * lane_index()) - row % 8 * kBlockRowBytes;
  }

  // Where a 16-byte unit lies within a swizzled row. The row that a lane gives to ldmatrix always
  // equals the lane's index modulo 8.
  __device__ __forceinline__ static int swizzled(int unit) {
    return 16 * (unit ^ lane_index() % 8);
  }

  __device__ __forceinline__ uint32_t fresh_row(int position, int chunk, KeyOrValue part) const {
    const int index =
        2 * ((position - row_.first_fresh) * chunks() + chunk) + static_cast<int>(part);
    return ptx::shared_address(shared().fresh[index]);
  }

  // This pass's tokens may not have reached the cache when the loader reads it. So ldmatrix, which
  // takes an address for each row, finds them in a copy. Tokens past the row's own are zeros.
  __device__ __forceinline__ uint32_t token_address(int position, int chunk, KeyOrValue part,
                                                    int unit, uint32_t streamed) const {
    const uint32_t other =
        position > last_ ? ptx::shared_address(shared().zeros) : fresh_row(position, chunk, part);
    return position < row_.first_fresh ? streamed : other + swizzled(unit);
  }

  // A lane takes a pair of each chunk.
  __device__ __forceinline__ Source head_source(const T* head, int chunk, bool wanted) const {
    const int own_elements = wanted ? op_.head_size - 2 * lane_index() : 0;
    return {head + 2 * lane_index() + chunk * kBlockColumns, chunk * kBlockColumns < own_elements};
  }

  // `index` counts the key's and the value's chunks in turn.
  __device__ __forceinline__ Source token_source(int position, int index) const {
    const InputColumns& heads = index % 2 == 0 ? op_.keys : op_.values;
    const int row = item_.row - (row_.position - min(position, last_));
    return head_source(heads.row<T>(row) + item_.kv_head * op_.head_size, index / 2,
                       position <= last_);
  }

  __device__ __forceinline__ void stage_token(int position, uint32_t* pairs) const {
    if (position > last_) return;
    // Under one branch, since ptxas would hold a register all through the kernel for each pair that
    // it rounds under a predicate
    if (in_fp8()) {
#pragma unroll
      for (int i = 0; i < 2 * kMostChunks; ++i)
        pairs[i] = dequantize_e4m3x2<T>(quantize_e4m3x2<T>(pairs[i]));
    }
    const uint32_t to = fresh_row(position, 0, KeyOrValue::kKey) + own_pair_offset(position);
#pragma unroll
    for (int i = 0; i < 2 * kMostChunks; ++i) {
      if (i > 1 && i / 2 >= chunks()) break;
      ptx::store_shared(to + i * kBlockRowBytes, pairs[i]);
    }
  }

  // A warp takes a query head and a fresh token.
  __device__ __forceinline__ void stage_inputs() const {
    const T* query = static_cast<const T*>(op_.queries) + item_.row * op_.query_pitch +
                     (item_.first_head + warp_index()) * op_.head_size;
    int position = max(row_.first_fresh, start_) + warp_index();
    if (warp_index() == 0) shared().zeros[lane_index()] = 0;

    worker_.handoff.wait();
    uint32_t pairs[3 * kMostChunks];
    worker_.handoff.receive(pairs, [&](int i) {
      return i < kMostChunks ? head_source(query, i, warp_index() < item_.heads)
                             : token_source(position, i - kMostChunks);
    });
#pragma unroll
    for (int chunk = 0; chunk < kMostChunks; ++chunk) {
      ptx::store_shared(ptx::shared_address(shared().queries[chunk][warp_index()]) +
                            own_pair_offset(warp_index()),
                        pairs[chunk]);
    }
    stage_token(position, pairs + kMostChunks);

    if constexpr (Worker::kMostFresh > kWorkerWarps) {
#pragma unroll 1
      while ((position += kWorkerWarps) <= last_) {
        uint32_t more[2 * kMostChunks];
        worker_.handoff.receive(more, [&](int i) { return token_source(position, i); });
        stage_token(position, more);
      }
    }
  }

  // From FP8 to the warp's own buffer, which lasts until the next call. `codes(index)` is the
  // address of the eight codes that give its 16 bytes at that index.
  template <class Codes>
  __device__ __forceinline__ static uint32_t dequantize(Codes codes) {
    const uint32_t copy = ptx::shared_address(shared().dequantized[warp_index()]);
    constexpr int kLaneVectors = kBlockElements / 8 / 32;
    uint2 vectors[kLaneVectors];
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i)
      vectors[i] = ptx::load_shared_pair(codes(32 * i + lane_index()));
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i)
      ptx::store_shared(copy + 16 * (32 * i + lane_index()), dequantize_e4m3x8<T>(vectors[i]));
    __syncwarp();
    return copy;
  }

  // S = Q Kᵀ. The heads fill only the upper half of the MMA's A operand.
  __device__ __forceinline__ void score(Scores (&scores)[kSplitPages]) const {
    const int token = lane_index() / 16 * 8 + lane_index() % 8;
    for_each_chunk([&](int chunk) {
      const uint32_t query_row = ptx::shared_address(shared().queries[chunk][lane_index() % 8]);
      const ptx::Fragment queries[2] = {ptx::ldmatrix(query_row + swizzled(lane_index() / 8)),
                                        ptx::ldmatrix(query_row + swizzled(lane_index() / 8 + 4))};
      for_each_page([&](int page, uint32_t buffer) {
        const uint32_t block =
            in_fp8()
                ? dequantize([&](int i) { return buffer + warp_index() * kBlockElements + 8 * i; })
                : buffer + warp_index() * kBlockBytes;
        const int position = start_ + page * kPageTokens + warp_index() * kBlockRows + token;
        ptx::Fragment keys[kBlockSteps];
#pragma unroll
        for (int step = 0; step < kBlockSteps; ++step) {
          const int unit = 2 * step + lane_index() / 8 % 2;
          keys[step] =
              ptx::ldmatrix(token_address(position, chunk, KeyOrValue::kKey, unit,
                                          block + token * kBlockRowBytes + swizzled(unit)));
        }
#pragma unroll
        for (int step = 0; step < kBlockSteps; ++step) {
          const uint32_t* query = queries[step / 2].reg + step % 2 * 2;
          ptx::mma<T>(scores[page], {{query[0], 0, query[1], 0}}, keys[step]);
        }
      });
    });
  }

  // P = exp(S - the warp's maximum), masked. Each warp needs all of P, as A fragments.
  __device__ __forceinline__ void share_probabilities(Scores (&scores)[kSplitPages]) const {
    const int own_start = start_ + warp_index() * kBlockRows + lane_index() % 4 * 2;
    const int first = first_visible(row_.position, op_.window);
    const auto score_at = [&](int i) -> float& { return scores[i / 4][i / 2 % 2][i % 2]; };
    float maximum = kNoScore;
#pragma unroll
    for (int i = 0; i < 4 * kSplitPages; ++i) {
      const int position = own_start + i / 4 * kPageTokens + i / 2 % 2 * 8 + i % 2;
      score_at(i) =
          position >= first && position <= last_ ? score_at(i) * op_.scale_log2 : -INFINITY;
      maximum = fmaxf(maximum, score_at(i));
    }
    maximum = max_lanes<4>(maximum);

    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4 * kSplitPages; ++i)
      sum += score_at(i) = ptx::fast_exp2(score_at(i) - maximum);
    const auto pair = [&](int i) { return pack_pair<T>(score_at(2 * i), score_at(2 * i + 1)); };
    shared().probabilities[warp_index()][lane_index()] = {pair(0), pair(1), pair(2), pair(3)};
    sum = sum_lanes<4>(sum);
    if (lane_index() % 4 == 0) shared().sums[lane_index() / 4][warp_index()] = {maximum, sum};
  }

  // O = P V. Each warp's tokens have an accumulator of their own, and then a factor that brings
  // them to the split's maximum.
  __device__ __forceinline__ void add_values() const {
    const int head = lane_index() / 4;
    uint4 probabilities[kWorkerWarps];
    float2 sums[kWorkerWarps];
    SplitPair total = {0, 0, kNoScore, 0};
#pragma unroll
    for (int warp = 0; warp < kWorkerWarps; ++warp) {
      probabilities[warp] = shared().probabilities[warp][lane_index()];
      sums[warp] = shared().sums[head][warp];
      total.maximum = fmaxf(total.maximum, sums[warp].x);
    }
    float factors[kWorkerWarps];
#pragma unroll
    for (int warp = 0; warp < kWorkerWarps; ++warp) {
      factors[warp] = ptx::fast_exp2(sums[warp].x - total.maximum);
      total.sum = fmaf(factors[warp], sums[warp].y, total.sum);
    }
    const int own_element = 8 * warp_index() + lane_index() % 4 * 2;
    SplitPair* to = split_pairs(op_, item_.row, row_, item_.split) +
                    ((item_.first_head + head) * op_.head_size + own_element) / 2;

    for_each_chunk([&](int chunk) {
      float outputs[kWorkerWarps][4] = {};
      for_each_page([&](int page, uint32_t buffer) {
        // One ldmatrix takes the warp's columns of two blocks
        uint32_t streamed = buffer + lane_index() * kBlockRowBytes + swizzled(warp_index());
        int pitch = kBlockRowBytes;
        if (in_fp8()) {
          const auto codes = [&](int i) {
            return buffer + i * kBlockColumns + swizzled(warp_index()) / 2;
          };
          streamed = dequantize(codes) + 16 * lane_index(), pitch = 16;
        }
        ptx::Fragment values[kWorkerWarps / 2];
#pragma unroll
        for (int i = 0; i < kWorkerWarps / 2; ++i) {
          const int position = start_ + page * kPageTokens + 32 * i + lane_index();
          values[i] = ptx::ldmatrix_trans(token_address(position, chunk, KeyOrValue::kValue,
                                                        warp_index(), streamed + 32 * i * pitch));
        }
#pragma unroll
        for (int warp = 0; warp < kWorkerWarps; ++warp) {
          const uint4& all = probabilities[warp];
          const uint32_t* value = values[warp / 2].reg + warp % 2 * 2;
          ptx::mma<T>(outputs[warp], {{page == 0 ? all.x : all.z, 0, page == 0 ? all.y : all.w, 0}},
                      value[0], value[1]);
        }
      });

      SplitPair pair = total;
#pragma unroll
      for (int warp = 0; warp < kWorkerWarps; ++warp) {
        pair.first = fmaf(factors[warp], outputs[warp][0], pair.first);
        pair.second = fmaf(factors[warp], outputs[warp][1], pair.second);
      }
      if (head < item_.heads && chunk * kBlockColumns + own_element < op_.head_size)
        worker_.handoff.send(to + chunk * kBlockColumns / 2, pair);
    });
  }

  Worker& worker_;
  const AttentionOp& op_;
  const AttentionItem& item_;
  const Row row_;
  const int start_;  // the position of the first page
  const int last_;   // that the item sees
};

}  // namespace warpfuse::cuda
