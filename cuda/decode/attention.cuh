// Split-KV attention. An item is one split of one KV head: each warp attends to its own block of
// every page, and the CTA joins the warps. The next Linear's prologue joins the splits.
#pragma once

#include "cuda/attention/tile.cuh"
#include "cuda/decode/worker.cuh"

namespace warpfuse::cuda {

// Where one head's split lies, in Workspace::split_sums and in padded heads of Workspace::splits.
__device__ __forceinline__ size_t split_index(const Workspace& space, int row, int head, int split) {
  return static_cast<size_t>(row * space.heads + head) * space.splits_per_head + split;
}

template <class T, int kSlabs>
class DecodeAttention {
 public:
  __device__ __forceinline__ DecodeAttention(Worker& worker, const AttentionOp& op,
                                             const AttentionItem& item)
      : worker_(worker), op_(op), item_(item), row_(worker.shared.rows[item.row]) {}

  __device__ __forceinline__ void run() {
    const T* const query[] = {lanes_query()};
    const FreshBlock fresh = find_fresh_block();
    worker_.grid.wait();
    STAMP(worker_, 1);

    Tile tile(query);
    if (fresh.position >= 0) fetch(fresh);
    STAMP(worker_, 2);
    for (int page = item_.first_page; page <= item_.last_page; ++page) attend(tile, page, fresh);
    STAMP(worker_, 3);
    join_warps(tile);
  }

 private:
  using Tile = AttentionTile<T, kSlabs, 1>;
  static constexpr int kHeadSize = kSlabs * kBlockColumns;

  // The one block of this warp's, if any, that the loader left out.
  struct FreshBlock {
    int position = -1;
    const T* head = nullptr;
    uint32_t copy = 0;  // shared address of [key, value][slab]
  };

  __device__ __forceinline__ const T* lanes_query() const {
    const int head = Worker::lane() / 4;
    if (head >= item_.heads) return nullptr;
    return static_cast<const T*>(worker_.space.queries) +
           (item_.row * worker_.space.heads + item_.first_head + head) * kHeadSize;
  }

  __device__ __forceinline__ FreshBlock find_fresh_block() const {
    const int first = first_fresh_block(row_);
    const int index = (Worker::warp() - first / kBlockRows) & (kWorkerWarps - 1);
    const int position = first + index * kBlockRows;
    const int page_index = position / kPageTokens;
    if (position > row_.position || page_index < item_.first_page || page_index > item_.last_page) {
      return {};
    }
    const Workspace& space = worker_.space;
    const int page = __ldg(space.pages_of(row_.slot) + page_index);
    return {position,
            static_cast<const T*>(op_.cache) +
                space.cache.head_start(page, item_.kv_head, KeyOrValue::kKey),
            ptx::shared_address(worker_.shared.fresh_blocks[index])};
  }

  __device__ __forceinline__ void fetch(const FreshBlock& fresh) const {
#pragma unroll
    for (int slab = 0; slab < 2 * kSlabs; ++slab) {
      copy_tokens<kBlockRows, 32>(fresh.copy + slab * kBlockBytes,
                                  fresh.head + slab * kSlabElements, fresh.position, row_.position);
    }
    ptx::commit_copies();
    ptx::wait_copies<0>();
    __syncwarp();
  }

  __device__ __forceinline__ void attend(Tile& tile, int page, const FreshBlock& fresh) {
    const int position = page * kPageTokens + Worker::warp() * kBlockRows;
    const int first = first_visible(row_.position, op_.window) - position;
    const int last = row_.position - position;
    const bool any_visible = first < kBlockRows && last >= 0;
    const auto with_block = [&](int slab, auto use) {
      const uint32_t streamed = worker_.ring.acquire();
      if (any_visible) use(position == fresh.position ? fresh.copy + slab * kBlockBytes : streamed);
      worker_.ring.release();
    };

    typename Tile::Scores scores[1] = {};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      with_block(slab, [&](uint32_t keys) { tile.score(scores[0], slab, keys); });
    }
    tile.softmax(scores, op_.scale_log2,
                 [&](int, int token) { return token >= first && token <= last; });
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      with_block(kSlabs + slab, [&](uint32_t values) { tile.accumulate(scores[0], slab, values); });
    }
  }

  __device__ __forceinline__ void join_warps(const Tile& tile) const {
    auto& shared = worker_.shared.attention;
    const float2 own_sums = tile.maximum_and_sum(0);
    WorkerBarrier::sync();  // the fresh blocks lie in the same memory
    if (const int head = Worker::lane() / 4; head < item_.heads) {
      shared.sums[Worker::warp()][head] = own_sums;
      tile.for_each_output(0, [&](int element, float first, float second) {
        store_pair(&shared.outputs[Worker::warp()][head][element], first, second);
      });
    }
    WorkerBarrier::sync();

    const int head = threadIdx.x / (kHeadSize / 4);
    const int element = threadIdx.x % (kHeadSize / 4) * 4;
    if (head < item_.heads) {
      float maximum = kNoScore;
#pragma unroll
      for (const auto& sums : shared.sums) maximum = fmaxf(maximum, sums[head].x);
      float sum = 0;
      float4 output = {};
#pragma unroll
      for (int warp = 0; warp < kWorkerWarps; ++warp) {
        const float weight = fast_exp2(shared.sums[warp][head].x - maximum);
        const auto part = reinterpret_cast<const float4&>(shared.outputs[warp][head][element]);
        sum = fmaf(weight, shared.sums[warp][head].y, sum);
        output = {fmaf(weight, part.x, output.x), fmaf(weight, part.y, output.y),
                  fmaf(weight, part.z, output.z), fmaf(weight, part.w, output.w)};
      }
      const Workspace& space = worker_.space;
      const size_t index = split_index(space, item_.row, item_.first_head + head, item_.split);
      store_quad(space.splits + index * kHeadSize + element, output);
      if (element == 0) space.split_sums[index] = {maximum, sum};
    }
  }

  Worker& worker_;
  const AttentionOp& op_;
  const AttentionItem& item_;
  const Row row_;
};

template <class T, int kSlabs>
__device__ __forceinline__ void run_attention(Worker& worker, const AttentionOp& op) {
  bool first_item = true;
  for_each_attention_item(worker.space, worker.shared.rows, worker.row_count, op.window,
                          worker.turn, [&](const AttentionItem& item) {
                            if (!first_item) WorkerBarrier::sync();
                            first_item = false;
                            DecodeAttention<T, kSlabs>(worker, op, item).run();
                          });
}

}  // namespace warpfuse::cuda
