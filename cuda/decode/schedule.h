// Which CTA does what in a decode op, and in which order. The loader and the workers both follow
// it.
//
// The order of every sum is fixed here, by a matrix's shape or a row's own position. Neither the
// other rows nor the size of the grid have a say, which makes a row's result repeatable.
#pragma once

#include "cuda/ops.h"

namespace warpfuse::cuda {

// The worker warps. A round is as many consecutive blocks of a tile, one for each.
inline constexpr int kWorkerWarps = 8;
inline constexpr int kWorkerThreads = 32 * kWorkerWarps;
static_assert(kLargestGroup <= kWorkerWarps * kBlockColumns, "a round starts with a cell");

// A slot of the ring holds this much of weights. Quantised ones bring their scales besides.
inline constexpr int kPlainSlotBytes = kWorkerWarps * kBlockBytes;
static_assert(kPlainSlotBytes == 2 * kSlabElements, "a slab of the cache fills one slot");

// For one row these are consecutive rounds of a tile. For more they are one round of several tiles.
WARPFUSE_HOST_DEVICE constexpr int rounds_per_slot(Codes codes) {
  return codes == Codes::kNone ? 1 : 16 / bits_of(codes);
}

// For one row a warp multiplies this many rounds of a tile at once, so that their latencies
// overlap.
WARPFUSE_HOST_DEVICE constexpr int rounds_per_turn(Codes codes) {
  return codes == Codes::kNone ? 3 : rounds_per_slot(codes);
}

WARPFUSE_HOST_DEVICE int slot_bytes_for(const TileLayout& layout) {
  return layout.bytes(rounds_per_slot(layout.codes) * kWorkerWarps);
}

// A CTA's turn among `ctas` that take an op's pieces in rotation.
struct Turn {
  int rank;
  int ctas;

  WARPFUSE_HOST_DEVICE static Turn of(int cta, int ctas, int first_cta) {
    return {cta >= first_cta ? cta - first_cta : cta - first_cta + ctas, ctas};
  }
};

// A CTA takes a matrix's tiles `rank`, `rank + ctas` and so on. Warp w multiplies block w of each
// round and adds that to its sums; then the warps' sums are added in their order.
WARPFUSE_HOST_DEVICE constexpr int rounds_of(const PackedMatrix& matrix) {
  return ceil_div(matrix.blocks, kWorkerWarps);
}

// How many tiles a CTA has from tile `first` on, up to kLimit. Such a group goes round by round.
template <int kLimit>
WARPFUSE_HOST_DEVICE int group_size(int first, const PackedMatrix& matrix, Turn turn) {
  int count = 0;
  for (int i = 0; i < kLimit; ++i) count += first + i * turn.ctas < matrix.tiles ? 1 : 0;
  return count;
}

// Attention cuts a sequence at fixed positions.
inline constexpr int kSplitPages = 2;
inline constexpr int kSplitTokens = kSplitPages * kPageTokens;

// Splits are merged this many at a time, onto the total of those before.
inline constexpr int kJoinedSplits = 7;

// Query heads that read a KV head together.
inline constexpr int kItemHeads = 8;

// The splits that a row attends to, both ends included.
struct SplitRange {
  int first;
  int last;

  WARPFUSE_HOST_DEVICE static SplitRange of(const Row& row, int window) {
    return {first_visible(row.position, window) / kSplitTokens, row.position / kSplitTokens};
  }
  WARPFUSE_HOST_DEVICE int count() const { return last - first + 1; }
};

struct AttentionItem {
  int row;
  int kv_head;
  int first_head;
  int heads;
  int split;
  int first_page;  // indices into the row's page table, both ends included
  int last_page;
};

template <class Visitor>
WARPFUSE_HOST_DEVICE void for_each_attention_item(const Workspace& space, const Row* rows,
                                                  int row_count, int window, Turn turn,
                                                  Visitor visit) {
  const int group = space.group_heads;
  const int per_split = space.split_items.value;
  int index = turn.rank;
  for (int row = 0; row < row_count; ++row) {
    const SplitRange splits = SplitRange::of(rows[row], window);
    const int first_page = first_visible(rows[row].position, window) / kPageTokens;
    const int last_page = rows[row].position / kPageTokens;
    for (; index < splits.count() * per_split; index += turn.ctas) {
      const int split = splits.first + space.split_items.divide(index);
      const int within = index - (split - splits.first) * per_split;
      const int kv_head = space.group_items.divide(within);
      const int skipped = (within - kv_head * space.group_items.value) * kItemHeads;
      const int start = split * kSplitPages;
      visit(AttentionItem{
          .row = row,
          .kv_head = kv_head,
          .first_head = kv_head * group + skipped,
          .heads = group - skipped < kItemHeads ? group - skipped : kItemHeads,
          .split = split,
          .first_page = start > first_page ? start : first_page,
          .last_page = start + kSplitPages <= last_page ? start + kSplitPages - 1 : last_page,
      });
    }
    index -= splits.count() * per_split;
  }
}

// Blocks of the cache from this position on are written during the launch. The loader, which never
// waits for a result, leaves them to the workers.
WARPFUSE_HOST_DEVICE constexpr int first_fresh_block(const Row& row) {
  return row.first_fresh / kBlockRows * kBlockRows;
}

}  // namespace warpfuse::cuda
