// Which CTA and warp does what in a decode op, and in which order. The loader and the workers both
// follow it.
//
// The order of every sum is fixed here, by a matrix's shape or a row's own position. Neither the
// other rows nor the size of the grid have a say, which makes a row's result repeatable.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/common/ops.h"

namespace warpfuse::cuda {

// Warp roles. After the workers come a helper that depends on the kernel's form, the loader and the
// watchdog.
inline constexpr int kWorkerWarps = 8;
inline constexpr int kWorkerThreads = 32 * kWorkerWarps;
inline constexpr int kLoaderWarp = kWorkerWarps + 1;
inline constexpr int kWatchdogWarp = kWorkerWarps + 2;

// A CTA's place among `ctas` that take an op's work items round-robin.
struct CtaRank {
  int rank;
  int ctas;

  WARPFUSE_HOST_DEVICE static CtaRank of(int cta, int ctas, int first_cta) {
    return {cta >= first_cta ? cta - first_cta : cta - first_cta + ctas, ctas};
  }
};

// Linear. A chain is one of eight partial sums over K: chain c has blocks c, c + 8 and so on, and a
// K iteration is a block of each. A block's product starts from zero, and is scaled and added to
// its chain's sum. In the persistent kernel each worker has a chain, and a CTA takes a matrix's
// tiles `rank`, `rank + ctas` and so on.
WARPFUSE_HOST_DEVICE constexpr int k_iterations(const PackedMatrix& matrix) {
  return ceil_div(matrix.blocks, kWorkerWarps);
}
static_assert(kLargestGroup <= kWorkerWarps * kBlockColumns,
              "a K iteration starts on a quantisation group");

WARPFUSE_HOST_DEVICE constexpr int chain_blocks(const PackedMatrix& matrix, int chain) {
  return ceil_div(matrix.blocks - chain, kWorkerWarps);
}

// In wide decode a CTA takes this many tiles.
inline constexpr int kWideTiles = 8;

// Split-K. If that gives too few CTAs to fill an H100, the chains are divided into equal splits.
// Every kernel adds the chains of each split in their order, and then the splits.
WARPFUSE_HOST_DEVICE constexpr int k_splits(const PackedMatrix& matrix) {
  constexpr int kFillingTiles = 132 * kWideTiles;  // on any GPU, since it decides the bits
  int splits = 1;
  for (int more = 2; more <= kWorkerWarps; more *= 2) {
    if (more * matrix.tiles <= kFillingTiles) splits = more;
  }
  return splits;
}

#ifdef __CUDACC__
template <int kCount, class Part>
__device__ __forceinline__ float2 add_in_order(Part part) {
  float2 total = part(0);
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    const float2 next = part(i);
    total = {total.x + next.x, total.y + next.y};
  }
  return total;
}

// `chain(i)` is that chain's sum for a pair of outputs, once `wait()` has returned.
template <class Wait, class Chain>
__device__ __forceinline__ float2 add_chains(int splits, Wait wait, Chain chain) {
  const auto add_splits = [&]<int kSplits>() {
    constexpr int kChains = kWorkerWarps / kSplits;
    wait();
    return add_in_order<kSplits>([&](int split) {
      return add_in_order<kChains>([&](int i) { return chain(split * kChains + i); });
    });
  };
  if (splits == 2) return add_splits.template operator()<2>();
  if (splits == 4) return add_splits.template operator()<4>();
  return add_splits.template operator()<1>();  // which is the order of eight splits too
}
#endif

// One row's 16-bit inputs for a K iteration.
inline constexpr int kIterationInputBytes = kWorkerWarps * kBlockRowBytes;

// A buffer of the ring holds up to this much of weights. Quantised ones bring their scales besides.
inline constexpr int kPlainBufferBytes = kWorkerWarps * kBlockBytes;
static_assert(kPlainBufferBytes == 2 * kChunkElements, "a head chunk of the cache fills a buffer");

// With mailboxes a buffer holds consecutive K iterations of a tile. In a batch it holds the same
// iteration of several tiles.
WARPFUSE_HOST_DEVICE constexpr int iterations_per_buffer(int bits) {
  return bits == 4 ? 4 : bits <= 8 ? 2 : 1;
}
WARPFUSE_HOST_DEVICE constexpr int iterations_per_buffer(QuantType type) {
  return iterations_per_buffer(packed_bits(type));
}
WARPFUSE_HOST_DEVICE int iterations_per_buffer(const TileLayout& layout) {
  return iterations_per_buffer(layout.bits());
}

WARPFUSE_HOST_DEVICE int buffer_bytes_for(const TileLayout& layout) {
  return layout.bytes(iterations_per_buffer(layout) * kWorkerWarps);
}

// With mailboxes a warp runs this many K iterations at once, so that their latencies overlap.
WARPFUSE_HOST_DEVICE constexpr int k_unroll(QuantType type) {
  return type == QuantType::kNone ? 3 : iterations_per_buffer(type);
}

// Several rows' inputs may not fit in shared memory. A group of tiles then goes through K in slices
// of as many whole unrolled steps as `room` has iterations for.
WARPFUSE_HOST_DEVICE int slice_iterations(const PackedMatrix& matrix, int room) {
  return matrix.layout.type == QuantType::kNone ? room - room % k_unroll(QuantType::kNone)
                                                : room & -iterations_per_buffer(matrix.layout);
}

// A CTA finishes up to this many of its tiles together, a pair of outputs to a lane.
inline constexpr int kGroupTiles = 32 / kTilePairs;

// In the group that starts with tile `first`.
WARPFUSE_HOST_DEVICE int tiles_in_group(int first, const PackedMatrix& matrix, CtaRank cta) {
  int count = 0;
  for (int i = 0; i < kGroupTiles; ++i) count += first + i * cta.ctas < matrix.tiles ? 1 : 0;
  return count;
}

// Experts. Their matrices are short in K, so a chain is a run of consecutive blocks, which one warp
// adds up in order. The chains are added in order too, and then the ranks. A warp takes a chain in
// pieces, of which a buffer of the ring holds one for each worker.
WARPFUSE_HOST_DEVICE constexpr int piece_blocks(QuantType type) {
  return iterations_per_buffer(type);
}

inline constexpr int kMostPieceBlocks = piece_blocks(QuantType::kInt4);
static_assert(kLargestExpertGroup <= piece_blocks(QuantType::kInt8) * kBlockColumns,
              "a piece starts on a quantisation group");

// For one row, the workers share a tile of the output: its chains, of every rank that it adds up.
// So an expert's tile has 1 << chain_shift chains, of which the last ones may be short or empty.
inline void choose_chains(ExpertsOp& op) {
  const unsigned workers = op.gated ? kWorkerWarps : std::max(kWorkerWarps / op.chosen.value, 1);
  op.chain_shift = std::countr_zero(std::bit_floor(workers));
  op.chain_blocks = round_up(ceil_div(op.matrix.blocks, 1 << op.chain_shift), kMostPieceBlocks);
}

WARPFUSE_HOST_DEVICE int output_tiles(const ExpertsOp& op) {
  return op.matrix.tiles * (op.gated ? op.chosen.value : 1);
}

// How often the workers each take a chain of such a tile: once, or twice for more than 8 ranks.
WARPFUSE_HOST_DEVICE int tile_rounds(const ExpertsOp& op) {
  return op.gated || op.chosen.value <= kWorkerWarps ? 1 : 2;
}
static_assert(kMaxChosenExperts <= 2 * kWorkerWarps);

struct ExpertChain {
  int rank;
  int tile;  // of the expert
  int first_block;
  int blocks;  // 0 or less if it has none

  // Chain `index` of a tile of one row's output.
  WARPFUSE_HOST_DEVICE static ExpertChain of(const ExpertsOp& op, int output_tile, int index) {
    const int rank = op.gated ? op.tiles.divide(output_tile) : index >> op.chain_shift;
    const int first = (index & ((1 << op.chain_shift) - 1)) * op.chain_blocks;
    const int left = rank < op.chosen.value ? op.matrix.blocks - first : 0;
    return {rank, op.gated ? output_tile - rank * op.matrix.tiles : output_tile, first,
            left < op.chain_blocks ? left : op.chain_blocks};
  }
};

// Attention is split-KV, with a sequence cut at fixed positions.
inline constexpr int kSplitPages = 2;
inline constexpr int kSplitTokens = kSplitPages * kPageTokens;

// Splits are merged this many at a time, onto the total of those before.
inline constexpr int kMergedSplits = 7;

// Query heads that read a KV head together.
inline constexpr int kItemHeads = 8;

// The most splits that a window touches.
constexpr int splits_in_window(int window) { return ceil_div(window - 1, kSplitTokens) + 1; }

// The splits that a row attends to, both ends included.
struct SplitRange {
  int first;
  int last;

  WARPFUSE_HOST_DEVICE static SplitRange of(const Row& row, int window) {
    return {first_visible(row.position, window) / kSplitTokens, row.position / kSplitTokens};
  }
  WARPFUSE_HOST_DEVICE int count() const { return last - first + 1; }
};

// A work item: some query heads of one row against one split of their KV head.
struct AttentionItem {
  int row;
  int kv_head;
  int first_head;
  int heads;
  int split;
  int first_page;  // indices into the row's page table, both ends included
  int last_page;
};

WARPFUSE_DISPATCH
template <class Visitor>
WARPFUSE_HOST_DEVICE void for_each_attention_item(const AttentionOp& op, const Row* rows,
                                                  int row_count, CtaRank cta, Visitor visit) {
  const int group = op.group_heads;
  const int per_split = op.split_items.value;
  int index = cta.rank;
  for (int row = 0; row < row_count; ++row) {
    const SplitRange splits = SplitRange::of(rows[row], op.window);
    for (; index < splits.count() * per_split; index += cta.ctas) {
      const int first_page = first_visible(rows[row].position, op.window) / kPageTokens;
      const int last_page = rows[row].position / kPageTokens;
      const int split = splits.first + op.split_items.divide(index);
      const int within = index - (split - splits.first) * per_split;
      const int kv_head = op.group_items.divide(within);
      const int skipped = (within - kv_head * op.group_items.value) * kItemHeads;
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

}  // namespace warpfuse::cuda
