// The loader warp. It streams all that its CTA will read, in order, and waits only for free slots,
// so memory stays busy while the workers hand results from one op to the next.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/decode/for_each_op.cuh"
#include "cuda/decode/ring.cuh"

namespace warpfuse::cuda {

// For one row: a tile at a time.
__device__ __forceinline__ void load_tiles(RingWriter& ring, const PackedMatrix& matrix,
                                           Turn turn) {
  const int tile_bytes = matrix.tile_bytes();
  const int slot_bytes = slot_bytes_for(matrix.layout);
  for (int tile = turn.rank; tile < matrix.tiles; tile += turn.ctas) {
#pragma unroll 1
    for (int done = 0; done < tile_bytes; done += slot_bytes) {
      ring.push({matrix.tile(tile) + done, min(slot_bytes, tile_bytes - done)});
    }
  }
}

// For a batch: a group of tiles at a time, round by round.
__device__ __forceinline__ void load_groups(RingWriter& ring, const PackedMatrix& matrix,
                                            Turn turn) {
  const int tile_bytes = matrix.tile_bytes();
  const int round_bytes = matrix.layout.bytes(kWorkerWarps);
  const int per_slot = rounds_per_slot(matrix.layout.codes);
  for (int first = turn.rank; first < matrix.tiles; first += kGroupTiles * turn.ctas) {
    const int tiles = group_size<kGroupTiles>(first, matrix, turn);
    for (int done = 0; done < tile_bytes; done += round_bytes) {
#pragma unroll 1
      for (int i = 0; i < tiles; i += per_slot) {
        ring.push({.from = matrix.tile(first + i * turn.ctas) + done,
                   .bytes = min(round_bytes, tile_bytes - done),
                   .count = min(per_slot, tiles - i),
                   .from_stride = turn.ctas * matrix.tile_bytes(),
                   .to_stride = round_bytes});
      }
    }
  }
}

__device__ __forceinline__ void load_cache(RingWriter& ring, const void* cache, int window,
                                           const DecodeArguments& arguments, const Row* rows,
                                           Turn turn) {
  const Workspace& space = arguments.space;
  const int element_bytes = space.cache.element_bytes(2);
  const auto load_item = [&](const AttentionItem& item) {
    const Row& row = rows[item.row];
    // Each lane looks up one page, so that the lookups overlap.
    const int lanes_index = min(item.first_page + lane_index(), item.last_page);
    const int lanes_page = __ldg(space.pages_of(row.slot) + lanes_index);
#pragma unroll 1
    for (int slab = 0; slab < 2 * space.cache.slabs; ++slab) {
#pragma unroll 1
      for (int index = item.first_page; index <= item.last_page; ++index) {
        const int page = __shfl_sync(kAllLanes, lanes_page, index - item.first_page);
        const int tokens = min(max(first_fresh_block(row) - index * kPageTokens, 0), kPageTokens);
        const size_t head = space.cache.head_start(page, item.kv_head, KeyOrValue::kKey);
        const size_t start = (head + slab * kSlabElements) * element_bytes;
        ring.push(
            {static_cast<const std::byte*>(cache) + start, tokens * kBlockColumns * element_bytes});
      }
    }
  };
  for_each_attention_item(space, rows, arguments.row_count, window, turn, load_item);
}

template <bool kSolo>
__device__ __forceinline__ void run_loader(const DecodeArguments& arguments) {
  RingWriter ring(arguments.ring);
  for_each_op(arguments.ops, arguments.op_count, [&](const Op& op, Turn turn) {
    ring.start_op();
    if (op.kind == OpKind::kLinear) {
      (kSolo ? load_tiles : load_groups)(ring, op.linear.matrix, turn);
    } else if (op.kind == OpKind::kAttention) {
      load_cache(ring, op.attention.cache, op.attention.window, arguments, decode_shared().rows,
                 turn);
    }
  });
  ring.wait_until_in_flight(0);
}

}  // namespace warpfuse::cuda
