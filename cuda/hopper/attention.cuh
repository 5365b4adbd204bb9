// Causal flash attention over the paged cache, with wgmma. Keys come a page at a time, and a page
// that a row cannot see leaves it unchanged, so its result does not depend on how its prompt was
// cut.
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/softmax.cuh"
#include "cuda/prefill/launch.cuh"

namespace warpfuse::cuda {

static_assert(kHopperQueryRows == kConsumerGroups * ptx::kWarpgroupRows &&
              kHopperQueryRows == kPageTokens);
inline constexpr int kSlabBytes = 2 * kSlabElements;

struct AttentionArguments {
  CUtensorMap queries;
  AttentionOp op;
  Workspace space;
  Pass pass;
};

template <int kSlabs>
struct AttentionShared {
  using Stages = Pipeline<2, kSlabs * kSlabBytes>;
  Stages queries, keys, values;
};

template <class T, int kSlabs>
class HopperAttention {
 public:
  __device__ __forceinline__ HopperAttention(const AttentionArguments& arguments,
                                             const AttentionShared<kSlabs>& shared)
      : arguments_(arguments),
        op_(arguments.op),
        space_(arguments.space),
        queries_(shared.queries),
        keys_(shared.keys),
        values_(shared.values) {}

  __device__ __forceinline__ void produce() {
    if (!is_producer()) return;
    for_each_item([&](const Item& item) {
      queries_.claim(kSlabs * kSlabBytes);
      for (int slab = 0; slab < kSlabs; ++slab) {
        ptx::copy_box(queries_.data() + slab * kSlabBytes, arguments_.queries,
                      {slab * kBlockColumns, item.head, item.rows.first_row}, queries_.filled());
      }
      queries_.advance();
      for (int index = item.first_page; index <= item.last_page; ++index) {
        const int page = space_.pages_of(item.slot)[index];
        const int tokens = min(item.position + item.rows.rows - index * kPageTokens, kPageTokens);
        const auto send = [&](Cursor& cursor, KeyOrValue part) {
          const size_t start = space_.cache.head_start(page, item.head / space_.group_heads, part);
          send_page(cursor, static_cast<const T*>(op_.cache) + start, tokens);
        };
        send(keys_, KeyOrValue::kKey);
        send(values_, KeyOrValue::kValue);
      }
    });
  }

  // A page's softmax runs while the tensor cores add up the values of the page before.
  __device__ __forceinline__ void consume() {
    if (group_ == 1) pass_turn();
    for_each_item([&](const Item& item) {
      const auto queries =
          ptx::SharedOperand::at(queries_.acquire() + group_ * ptx::kWarpgroupRows * kLineBytes);
      RunningSoftmax softmax(op_.scale_log2);
      Scores scores;
      Weights weights;
      Outputs outputs = {};
      const auto weigh = [&](int page) {
        ptx::pin(scores);
        keys_.release(), keys_.advance();
        mask(scores, item, page);
        softmax.weigh(scores);
        ptx::pin(scores);
      };
      const auto finish_values = [&] {
        ptx::wait_products<0>();
        ptx::pin(outputs);
        values_.release(), values_.advance();
      };

      take_turn([&] { start_scores(scores, queries); });
      ptx::wait_products<0>();
      weigh(item.first_page);
      narrow(scores, weights);
#pragma unroll 1
      for (int page = item.first_page + 1; page <= item.last_page; ++page) {
        take_turn([&] { start_scores(scores, queries), start_values(outputs, weights); });
        ptx::wait_products<1>();
        weigh(page);
        finish_values();
        softmax.rescale(outputs);
        narrow(scores, weights);
      }
      queries_.release(), queries_.advance();
      start_values(outputs, weights);
      finish_values();
      store(outputs, softmax, item);
    });
  }

 private:
  using Cursor = typename AttentionShared<kSlabs>::Stages::Cursor;
  using Scores = float[kPageTokens / 2];
  using Weights = ptx::Fragment[kPageTokens / 16];
  using Outputs = float[kSlabs * kBlockColumns / 2];

  // One head of one tile of rows.
  struct Item {
    QueryTile rows;
    int head;
    int slot;
    int position;  // of the first row
    int first_page, last_page;
  };

  // Later tiles see more keys, so they go first, and the CTAs take them back and forth.
  template <class Visitor>
  __device__ __forceinline__ void for_each_item(Visitor visit) const {
    const Pass& pass = arguments_.pass;
    const unsigned heads = space_.heads;
#pragma unroll 1
    for (unsigned lap = 0;; ++lap) {
      const unsigned index =
          lap * gridDim.x + (lap % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
      if (index >= pass.tile_count * heads) return;
      const QueryTile rows = pass.tiles[pass.tile_count - 1 - index / heads];
      const Row& first = pass.rows[rows.first_row];
      visit(Item{rows, static_cast<int>(index % heads), first.slot, first.position,
                 first_visible(first.position, op_.window) / kPageTokens,
                 (first.position + rows.rows - 1) / kPageTokens});
    }
  }

  // The warpgroups issue their products in turn, so that each has its softmax during the other's.
  template <class Issue>
  __device__ __forceinline__ void take_turn(Issue issue) const {
    ptx::sync_barrier(1 + group_, kConsumerThreads);
    issue();
    pass_turn();
  }

  __device__ __forceinline__ void pass_turn() const {
    ptx::arrive_at_barrier(2 - group_, kConsumerThreads);
  }

  // The rest of the page becomes zeros: it may hold NaN, which a weight of zero would not cancel.
  __device__ __forceinline__ void send_page(Cursor& cursor, const T* from, int tokens) const {
    const int bytes = tokens * kLineBytes;
    cursor.claim(kSlabs * kSlabBytes);
    for (int slab = 0; slab < kSlabs; ++slab) {
      const uint32_t to = cursor.data() + slab * kSlabBytes;
      ptx::copy_bytes(to, from + slab * kSlabElements, bytes, cursor.filled());
      if (bytes < kSlabBytes)
        ptx::copy_bytes(to + bytes, space_.zeros, kSlabBytes - bytes, cursor.filled());
    }
    cursor.advance();
  }

  __device__ __forceinline__ void start_scores(Scores& scores, ptx::SharedOperand queries) const {
    const auto keys = ptx::SharedOperand::at(keys_.acquire());
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < kSlabs * kBlockSteps; ++step) {
      const int offset =
          step / kBlockSteps * kSlabBytes + step % kBlockSteps * (kLineBytes / kBlockSteps);
      ptx::wgmma<T>(scores, queries + offset, keys + offset, step > 0);
    }
    ptx::commit_products();
  }

  __device__ __forceinline__ void start_values(Outputs& outputs, const Weights& weights) const {
    const auto values = ptx::SharedOperand::at(values_.acquire(), kSlabBytes);
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
      ptx::wgmma<T, true>(outputs, weights[step], values + step * kBlockBytes, true);
    }
    ptx::commit_products();
  }

  __device__ __forceinline__ static int own_row(int half) {
    return warp_index() * kBlockRows + half * 8 + lane_index() / 4;
  }

  __device__ __forceinline__ void mask(Scores& scores, const Item& item, int page) const {
    const int start = page * kPageTokens;
    if (start + kPageTokens - 1 <= item.position &&
        start >= first_visible(item.position + kHopperQueryRows - 1, op_.window)) {
      return;
    }
    const int own_start = start + lane_index() % 4 * 2;
    int first[2];
    unsigned count[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = item.position + own_row(half);
      first[half] = first_visible(position, op_.window) - own_start;
      count[half] = position + 1 - own_start - first[half];
    }
#pragma unroll
    for (int i = 0; i < kPageTokens / 2; ++i) {
      const unsigned index = i / 4 * 8 + i % 2 - first[i / 2 % 2];
      scores[i] = index < count[i / 2 % 2] ? scores[i] : -INFINITY;
    }
  }

  __device__ __forceinline__ static void narrow(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < kPageTokens / 4; ++i)
      weights[i / 4].quarter[i % 4] = pack_pair<T>(scores[2 * i], scores[2 * i + 1]);
  }

  __device__ __forceinline__ void store(const Outputs& outputs, const RunningSoftmax& softmax,
                                        const Item& item) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = fast_inverse(softmax.sum(half));
      if (own_row(half) >= item.rows.rows) continue;
      const size_t row = item.rows.first_row + own_row(half);
      T* to = static_cast<T*>(op_.output) + row * space_.attended_pitch +
              item.head * space_.head_size + lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kSlabs * kBlockColumns / 8; ++i) {
        const float* pair = outputs + 4 * i + 2 * half;
        if (8 * i < space_.head_size) store_pair(to + 8 * i, pair[0] * scale, pair[1] * scale);
      }
    }
  }

  const AttentionArguments& arguments_;
  const AttentionOp& op_;
  const Workspace& space_;
  const int group_ = warpgroup_index();
  Cursor queries_, keys_, values_;
};

}  // namespace warpfuse::cuda
