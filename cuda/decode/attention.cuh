// Split-KV attention, in two steps. In a work item each warp attends to its own 16 tokens of every
// page, and the CTA merges the warps. Then each pair of outputs merges its splits, in their order.
#pragma once

#include "cuda/attention/warp_attention.cuh"
#include "cuda/common/fp8_cache.cuh"
#include "cuda/common/handoff.cuh"
#include "cuda/decode/features.h"
#include "cuda/decode/worker.cuh"

namespace warpfuse::cuda {

__device__ __forceinline__ SplitPair* split_pairs(const AttentionOp& op, const Row& row,
                                                  int split) {
  return op.splits + static_cast<size_t>(row.first_split + split) * (op.output_pitch / 2);
}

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

// One work item. `Cached` is T, or uint8_t for a cache in FP8.
template <class T, class Cached, int kHeadChunks, class Worker>
class SplitAttention {
 public:
  __device__ __forceinline__ SplitAttention(Worker& worker, const AttentionOp& op,
                                            const AttentionItem& item)
      : worker_(worker),
        op_(op),
        item_(item),
        row_(worker.rows[item.row]),
        fresh_(find_fresh_block()) {}

  __device__ __forceinline__ void run() {
    Tile tile = receive_inputs();
    attend(tile);
    merge_warps(tile);
  }

 private:
  using Tile = WarpAttention<T, kHeadChunks, 1>;
  static constexpr bool kFp8 = sizeof(Cached) == 1;
  static constexpr bool kPolls = decltype(Worker::handoff)::kPolls;
  static constexpr int kTokenPairs = 2 * kHeadChunks;  // a lane's, of a key and a value
  static constexpr int kCachedBlockBytes = kBlockElements * sizeof(Cached);

  // The one block of this warp's, if any, that the loader left out.
  struct FreshBlock {
    int position;  // or -1
    const Cached* head;
    uint32_t copy;  // shared address of [key, value][chunk]
  };

  __device__ __forceinline__ FreshBlock find_fresh_block() const {
    const int first = first_fresh_block(row_);
    const int index = (warp_index() - first / kBlockRows) & (kWorkerWarps - 1);
    const int position = first + index * kBlockRows;
    const int page_index = position / kPageTokens;
    if (position > row_.position || page_index < item_.first_page || page_index > item_.last_page) {
      return {-1, nullptr, 0};
    }
    const int page = op_.tables.page(row_.slot, page_index);
    DecodeShared::Work& work = decode_shared().work;
    return {position,
            static_cast<const Cached*>(op_.cache) +
                op_.layout.head_start(page, item_.kv_head, KeyOrValue::kKey),
            kFp8 ? ptx::shared_address(work.fp8_blocks.fresh[index])
                 : ptx::shared_address(work.fresh_blocks[index])};
  }

  __device__ __forceinline__ void request_fresh_block(int last_position) const {
    if (fresh_.position < 0) return;
#pragma unroll
    for (int chunk = 0; chunk < 2 * kHeadChunks; ++chunk) {
      copy_tokens<kBlockRows, 32>(fresh_.copy + chunk * kCachedBlockBytes,
                                  fresh_.head + chunk * kChunkElements, fresh_.position,
                                  last_position);
    }
    ptx::cp_async_commit();
  }

  // Without a grid barrier, this pass's keys and values may not have reached the cache yet. They
  // then come by mailbox, a pair of each chunk to a lane. `back` counts rows from this one.
  __device__ __forceinline__ bool needs_token(int back) const {
    const int position = row_.position - back;
    return position >= row_.first_fresh && position / kBlockRows * kBlockRows == fresh_.position;
  }

  __device__ __forceinline__ Source token_source(int back, int chunk) const {
    const bool is_key = chunk < kHeadChunks;
    const int element = chunk % kHeadChunks * kBlockColumns + 2 * lane_index();
    const T* row = static_cast<const T*>(is_key ? op_.keys : op_.values) +
                   (item_.row - back) * (is_key ? op_.key_pitch : op_.value_pitch);
    return {row + item_.kv_head * op_.head_size + element,
            needs_token(back) && element < op_.head_size};
  }

  __device__ __forceinline__ void add_token(int back, const uint32_t* pairs) const {
    if (!needs_token(back)) return;
    const int index = index_in_block((row_.position - back) % kBlockRows, 2 * lane_index());
#pragma unroll
    for (int chunk = 0; chunk < 2 * kHeadChunks; ++chunk) {
      const int element = chunk * kBlockElements + index;
      if constexpr (kFp8) {
        ptx::store_shared(fresh_.copy + element, quantize_e4m3x2<T>(pairs[chunk]));
      } else {
        ptx::store_shared(fresh_.copy + 2 * element, pairs[chunk]);
      }
    }
  }

  // Those of a draft's earlier rows.
  __device__ __forceinline__ void add_earlier_tokens() const {
    if constexpr (constexpr int kMost = Worker::kMostRows - 1; kMost > 0) {
      if (row_.position == row_.first_fresh) return;
      uint32_t pairs[kMost * kTokenPairs];
      worker_.handoff.receive(
          pairs, [&](int i) { return token_source(1 + i / kTokenPairs, i % kTokenPairs); });
#pragma unroll
      for (int i = 0; i < kMost; ++i) add_token(1 + i, pairs + i * kTokenPairs);
    }
  }

  // The address of a block in 16 bits. If that is a copy, it lasts until the next call.
  __device__ __forceinline__ uint32_t in_16_bits(uint32_t block) const {
    if (!kFp8) return block;
    const uint32_t copy =
        ptx::shared_address(decode_shared().work.fp8_blocks.dequantized[warp_index()]);
    constexpr int kLaneVectors = kBlockElements / 8 / 32;
    uint2 codes[kLaneVectors];
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i)
      codes[i] = ptx::load_shared_pair(block + 8 * (32 * i + lane_index()));
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i)
      ptx::store_shared(copy + 16 * (32 * i + lane_index()), dequantize_e4m3x8<T>(codes[i]));
    __syncwarp();
    return copy;
  }

  __device__ __forceinline__ Tile receive_inputs() const {
    const int head_size = op_.head_size;
    const T* query = static_cast<const T*>(op_.queries) + item_.row * op_.query_pitch +
                     (item_.first_head + lane_index() / 4) * head_size;

    // Start on the fresh block, which then arrives while the query is awaited
    worker_.handoff.wait();
    request_fresh_block(kPolls ? row_.first_fresh - 1 : row_.position);

    uint32_t pairs[Tile::kQueryPairs + (kPolls ? kTokenPairs : 0)];
    worker_.handoff.receive(pairs, [&](int i) {
      if (const int element = Tile::query_element(i); i < Tile::kQueryPairs) {
        return Source{query + element, lane_index() / 4 < item_.heads && element < head_size};
      }
      return token_source(0, i - Tile::kQueryPairs);
    });

    if (fresh_.position >= 0) {
      ptx::cp_async_wait<0>();
      __syncwarp();
      if constexpr (kPolls) {
        add_token(0, pairs + Tile::kQueryPairs);
        add_earlier_tokens();
        __syncwarp();
      }
    }
    return Tile([&](int, int index) { return pairs[index]; });
  }

  // All scores of the split come first, so it needs one softmax and no rescaling.
  __device__ __forceinline__ void attend(Tile& tile) const {
    const int start = item_.first_page * kPageTokens + warp_index() * kBlockRows;
    const int first = first_visible(row_.position, op_.window) - start;
    const int last = min(row_.position, (item_.last_page + 1) * kPageTokens - 1) - start;
    const float scale_log2 = op_.scale_log2;
    const auto for_each_block = [&](int first_chunk, auto use) {
#pragma unroll
      for (int chunk = 0; chunk < kHeadChunks; ++chunk) {
#pragma unroll
        for (int page = 0; page < kSplitPages; ++page) {
          if (item_.first_page + page > item_.last_page) break;
          const int offset = page * kPageTokens;
          const uint32_t streamed = worker_.ring.acquire() + warp_index() * kCachedBlockBytes;
          const uint32_t copied = fresh_.copy + (first_chunk + chunk) * kCachedBlockBytes;
          if (offset <= last)
            use(page, chunk, in_16_bits(start + offset == fresh_.position ? copied : streamed));
          worker_.ring.release();
        }
      }
    };

    // S = Q Kᵀ
    typename Tile::Scores scores[kSplitPages] = {};
    for_each_block(
        0, [&](int page, int chunk, uint32_t keys) { tile.score(scores[page], chunk, keys); });

    // P = softmax(S), masked
    tile.softmax(scores, scale_log2, [&](int, int token) {
      const int offset = token / kBlockRows * kPageTokens + token % kBlockRows;
      return offset >= first && offset <= last;
    });

    // O = P V
    for_each_block(kHeadChunks, [&](int page, int chunk, uint32_t values) {
      tile.accumulate(scores[page], chunk, values);
    });
  }

  __device__ __forceinline__ void merge_warps(const Tile& tile) const {
    // Each warp stores its partial result, over the fresh blocks once all are done with those
    DecodeShared::Attention& shared = decode_shared().work.attention;
    const float2 own_sums = tile.maximum_and_sum(0);
    WorkerBarrier::sync();
    if (const int head = lane_index() / 4; head < item_.heads) {
      if (lane_index() % 4 == 0) shared.sums[head][warp_index()] = own_sums;
      tile.for_each_output(0, [&](int element, float first, float second) {
        store_pair(&shared.outputs[warp_index()][head][element], first, second);
      });
    }
    SplitPair* to = split_pairs(op_, row_, item_.split);
    const int head_size = op_.head_size;
    WorkerBarrier::sync();

    // A thread merges one pair of a head
    constexpr int kHeadThreads = kHeadChunks * kBlockColumns / 2;
    const int element = threadIdx.x % kHeadThreads * 2;
    if (element >= head_size) return;
    for (int head = threadIdx.x / kHeadThreads; head < item_.heads;
         head += kWorkerThreads / kHeadThreads) {
      SplitPair parts[kWorkerWarps];
#pragma unroll
      for (int warp = 0; warp < kWorkerWarps; ++warp) {
        const auto output = reinterpret_cast<const float2&>(shared.outputs[warp][head][element]);
        parts[warp] = {output.x, output.y, shared.sums[head][warp].x, shared.sums[head][warp].y};
      }
      worker_.handoff.send(to + ((item_.first_head + head) * head_size + element) / 2,
                           merge(parts));
    }
  }

  Worker& worker_;
  const AttentionOp& op_;
  const AttentionItem& item_;
  const Row row_;
  const FreshBlock fresh_;
};

template <class T, class Cached, int kHeadChunks, class Worker>
__device__ __forceinline__ void attend_to_splits(Worker& worker, const AttentionOp& op) {
  bool first_item = true;
  for_each_attention_item(op, worker.rows, worker.row_count, worker.cta,
                          [&](const AttentionItem& item) WARPFUSE_INLINE {
                            if (!first_item) WorkerBarrier::sync();
                            first_item = false;
                            SplitAttention<T, Cached, kHeadChunks, Worker>(worker, op, item).run();
                          });
}

// One pair of the output of row `index`, by one thread.
template <class T, class Handoff>
__device__ __forceinline__ void merge_splits(const AttentionOp& op, int index, const Row& row,
                                             int pair, Handoff& handoff) {
  const SplitRange splits = SplitRange::of(row, op.window);
  const int pitch = op.output_pitch / 2;
  const bool padding = 2 * pair >= op.heads * op.head_size;
  uint32_t* output = static_cast<uint32_t*>(op.output) + index * pitch + pair;

  SplitPair total = {0, 0, kNoScore, 0};
#pragma unroll 1
  for (int start = splits.first; start <= splits.last; start += kMergedSplits) {
    SplitPair* from = split_pairs(op, row, start) + pair;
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
      handoff.send(output, pack_pair<T>(total.first * scale, total.second * scale));
    }
#pragma unroll
    for (int i = 0; i < kMergedSplits; ++i) {
      if (i < count) handoff.discard(from + i * pitch);
    }
  }
}

// Calls `visit.operator()<kChosen>()` with kSecond or kFirst. It has code only for those among
// kFeatures, and looks at `second` only if both are.
template <unsigned kFeatures, Feature kFirst, Feature kSecond, class Visitor>
__device__ __forceinline__ void with_either(bool second, Visitor visit) {
  if constexpr ((kFeatures & kSecond) != 0) {
    if ((kFeatures & kFirst) == 0 || second) return visit.template operator()<kSecond>();
  }
  if constexpr ((kFeatures & kFirst) != 0) visit.template operator()<kFirst>();
}

template <class T, unsigned kFeatures, class Worker>
__device__ __forceinline__ void run_op(Worker& worker, const AttentionOp& op) {
  with_either<kFeatures, kHeadsTo64, kHeadsTo128>(
      op.layout.head_chunks > 1, [&]<Feature kHeads>() WARPFUSE_INLINE {
        with_either<kFeatures, k16BitCache, kFp8Cache>(
            op.layout.fp8, [&]<Feature kCache>() WARPFUSE_INLINE {
              using Cached = std::conditional_t<kCache == kFp8Cache, uint8_t, T>;
              attend_to_splits<T, Cached, kHeads == kHeadsTo64 ? 1 : 2>(worker, op);
            });
      });
  if constexpr (!decltype(worker.handoff)::kPolls) {
    worker.handoff.arrive();
    worker.handoff.wait();
  }
  for_each_item(worker, op.output_pitch / 2, [&](int row, int pair) {
    merge_splits<T>(op, row, worker.rows[row], pair, worker.handoff);
  });
}

}  // namespace warpfuse::cuda
