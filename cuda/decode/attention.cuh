// Split-KV attention. An item is one split of one KV head: each warp attends to its own block of
// every page, and the CTA joins the warps. Then the splits are merged.
#pragma once

#include "cuda/decode/merge.cuh"
#include "cuda/stages/fp8_cache.cuh"

namespace warpfuse::cuda {

// `Cached` is T, or uint8_t for a cache in FP8.
template <class T, class Cached, int kSlabs, class Worker>
class DecodeAttention {
 public:
  __device__ __forceinline__ DecodeAttention(Worker& worker, const AttentionOp& op,
                                             const AttentionItem& item)
      : worker_(worker),
        space_(worker.space),
        op_(op),
        item_(item),
        row_(decode_shared().rows[item.row]),
        fresh_(find_fresh_block()) {}

  __device__ __forceinline__ void run() {
    Tile tile = receive_inputs();
    attend(tile);
    join_warps(tile);
  }

 private:
  using Tile = AttentionTile<T, kSlabs, 1>;
  static constexpr bool kFp8 = sizeof(Cached) == 1;
  static constexpr int kCachedBlockBytes = kBlockElements * sizeof(Cached);

  // The one block of this warp's, if any, that the loader left out.
  struct FreshBlock {
    int position;  // or -1
    const Cached* head;
    uint32_t copy;  // shared address of [key, value][slab]
  };

  __device__ __forceinline__ FreshBlock find_fresh_block() const {
    const int first = first_fresh_block(row_);
    const int index = (warp_index() - first / kBlockRows) & (kWorkerWarps - 1);
    const int position = first + index * kBlockRows;
    const int page_index = position / kPageTokens;
    if (position > row_.position || page_index < item_.first_page || page_index > item_.last_page) {
      return {-1, nullptr, 0};
    }
    const int page = page_index == row_.position / kPageTokens
                         ? row_.page
                         : __ldg(space_.pages_of(row_.slot) + page_index);
    DecodeShared::Work& work = decode_shared().work;
    return {position,
            static_cast<const Cached*>(op_.cache) +
                space_.cache.head_start(page, item_.kv_head, KeyOrValue::kKey),
            kFp8 ? ptx::shared_address(work.fp8_blocks.fresh[index])
                 : ptx::shared_address(work.fresh_blocks[index])};
  }

  __device__ __forceinline__ void request_fresh_block(int last_position) const {
    if (fresh_.position < 0) return;
#pragma unroll
    for (int slab = 0; slab < 2 * kSlabs; ++slab) {
      copy_tokens<kBlockRows, 32>(fresh_.copy + slab * kCachedBlockBytes,
                                  fresh_.head + slab * kSlabElements, fresh_.position,
                                  last_position);
    }
    ptx::commit_copies();
  }

  // `pairs` has this lane's pair of each slab of the row's own key and value.
  __device__ __forceinline__ void add_newest_token(const uint32_t* pairs) const {
    const int index = index_in_block(row_.position % kBlockRows, 2 * lane_index());
#pragma unroll
    for (int slab = 0; slab < 2 * kSlabs; ++slab) {
      const int element = slab * kBlockElements + index;
      if constexpr (kFp8) {
        ptx::store_shared(fresh_.copy + element, narrow_pair<T>(pairs[slab]));
      } else {
        ptx::store_shared(fresh_.copy + 2 * element, pairs[slab]);
      }
    }
    __syncwarp();
  }

  // The address of a block in 16 bits. If that is a copy, it lasts until the next call.
  __device__ __forceinline__ uint32_t in_16_bits(uint32_t block) const {
    if (!kFp8) return block;
    const uint32_t copy =
        ptx::shared_address(decode_shared().work.fp8_blocks.widened[warp_index()]);
    constexpr int kSweeps = kBlockElements / 8 / 32;
    uint2 codes[kSweeps];
#pragma unroll
    for (int i = 0; i < kSweeps; ++i)
      codes[i] = ptx::load_shared_pair(block + 8 * (32 * i + lane_index()));
#pragma unroll
    for (int i = 0; i < kSweeps; ++i)
      ptx::store_shared(copy + 16 * (32 * i + lane_index()), widen_codes<T>(codes[i]));
    __syncwarp();
    return copy;
  }

  // Without a barrier, this row's key and value may not have reached the cache yet. They then come
  // with the query, a pair of each slab to a lane.
  __device__ __forceinline__ Tile receive_inputs() const {
    constexpr int kNewestPairs = Worker::kSolo ? 2 * kSlabs : 0;
    worker_.handoff.wait();
    request_fresh_block(Worker::kSolo ? row_.position - 1 : row_.position);

    const T* heads = static_cast<const T*>(op_.input) + item_.row * space_.heads_pitch;
    const int head_size = space_.head_size;
    const T* query = heads + (item_.first_head + lane_index() / 4) * head_size;
    const T* key = heads + (space_.heads + item_.kv_head) * head_size;
    uint32_t pairs[Tile::kQueryPairs + kNewestPairs];
    worker_.handoff.receive(pairs, [&](int i) {
      if (const int element = Tile::query_element(i); i < Tile::kQueryPairs) {
        return Source{query + element, lane_index() / 4 < item_.heads && element < head_size};
      }
      const int slab = i - Tile::kQueryPairs;
      const int element = slab % kSlabs * kBlockColumns + 2 * lane_index();
      return Source{key + slab / kSlabs * space_.cache.kv_heads * head_size + element,
                    fresh_.position >= 0 && element < head_size};
    });

    if (fresh_.position >= 0) {
      ptx::wait_copies<0>();
      __syncwarp();
      if constexpr (Worker::kSolo) add_newest_token(pairs + Tile::kQueryPairs);
    }
    return Tile([&](int, int index) { return pairs[index]; });
  }

  // The ring brings a slab of each page, then the next slab.
  __device__ __forceinline__ void attend(Tile& tile) const {
    const int start = item_.first_page * kPageTokens + warp_index() * kBlockRows;
    const int first = first_visible(row_.position, op_.window) - start;
    const int last = min(row_.position, (item_.last_page + 1) * kPageTokens - 1) - start;
    const auto for_each_block = [&](int first_slab, auto use) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
        for (int page = 0; page < kSplitPages; ++page) {
          if (item_.first_page + page > item_.last_page) break;
          const int offset = page * kPageTokens;
          const uint32_t streamed = worker_.ring.acquire() + warp_index() * kCachedBlockBytes;
          const uint32_t copied = fresh_.copy + (first_slab + slab) * kCachedBlockBytes;
          if (offset <= last)
            use(page, slab, in_16_bits(start + offset == fresh_.position ? copied : streamed));
          worker_.ring.release();
        }
      }
    };

    typename Tile::Scores scores[kSplitPages] = {};
    for_each_block(
        0, [&](int page, int slab, uint32_t keys) { tile.score(scores[page], slab, keys); });
    tile.softmax(scores, op_.scale_log2, [&](int, int token) {
      const int offset = token / kBlockRows * kPageTokens + token % kBlockRows;
      return offset >= first && offset <= last;
    });
    for_each_block(kSlabs, [&](int page, int slab, uint32_t values) {
      tile.accumulate(scores[page], slab, values);
    });
  }

  __device__ __forceinline__ void join_warps(const Tile& tile) const {
    DecodeShared::Attention& shared = decode_shared().work.attention;
    const float2 own_sums = tile.maximum_and_sum(0);
    WorkerBarrier::sync();  // the fresh blocks lie in the same memory
    if (const int head = lane_index() / 4; head < item_.heads) {
      if (lane_index() % 4 == 0) shared.sums[head][warp_index()] = own_sums;
      tile.for_each_output(0, [&](int element, float first, float second) {
        store_pair(&shared.outputs[warp_index()][head][element], first, second);
      });
    }
    SplitPair* to = split_pairs(op_, space_, item_.row, item_.split);
    WorkerBarrier::sync();

    constexpr int kHeadThreads = kSlabs * kBlockColumns / 2;
    const int element = threadIdx.x % kHeadThreads * 2;
    if (element >= space_.head_size) return;
    for (int head = threadIdx.x / kHeadThreads; head < item_.heads;
         head += kWorkerThreads / kHeadThreads) {
      SplitPair parts[kWorkerWarps];
#pragma unroll
      for (int warp = 0; warp < kWorkerWarps; ++warp) {
        const auto output = reinterpret_cast<const float2&>(shared.outputs[warp][head][element]);
        parts[warp] = {output.x, output.y, shared.sums[head][warp].x, shared.sums[head][warp].y};
      }
      worker_.handoff.send(to + ((item_.first_head + head) * space_.head_size + element) / 2,
                           join(parts));
    }
  }

  Worker& worker_;
  const Workspace& space_;
  const AttentionOp& op_;
  const AttentionItem& item_;
  const Row row_;
  const FreshBlock fresh_;
};

template <class T, class Cached, int kSlabs, class Worker>
__device__ __forceinline__ void attend_to_splits(Worker& worker, const AttentionOp& op) {
  bool first_item = true;
  for_each_attention_item(worker.space, decode_shared().rows, worker.row_count, op.window,
                          worker.turn, [&](const AttentionItem& item) {
                            if (!first_item) WorkerBarrier::sync();
                            first_item = false;
                            DecodeAttention<T, Cached, kSlabs, Worker>(worker, op, item).run();
                          });
}

// The kinds of cache that a kernel has code for.
enum class Caches { k16Bit, kFp8, kBoth };

template <class T, int kSlabs, Caches kCaches, class Worker>
__device__ __forceinline__ void run_attention(Worker& worker, const AttentionOp& op) {
  if (kCaches == Caches::kBoth ? __builtin_expect(worker.space.cache.fp8, false)
                               : kCaches == Caches::kFp8) {
    attend_to_splits<T, uint8_t, kSlabs>(worker, op);
  } else {
    attend_to_splits<T, T, kSlabs>(worker, op);
  }
  if constexpr (!Worker::kSolo) {
    worker.handoff.arrive();
    worker.handoff.wait();
  }
  run_merge<T>(worker, op);
}

}  // namespace warpfuse::cuda
