// The loader warp. It streams all that its CTA will read, in order, and waits only for free slots,
// so memory stays busy while the workers hand results from one op to the next.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/decode/for_each_op.cuh"
#include "cuda/decode/ring.cuh"

namespace warpfuse::cuda {

template <int kTilesAtOnce>
__device__ __forceinline__ void load_matrix(RingWriter& ring, const PackedMatrix& matrix,
                                            Turn turn) {
  const size_t tile_bytes = static_cast<size_t>(matrix.blocks) * kBlockBytes;
  for (int first = turn.rank; first < matrix.tiles; first += kTilesAtOnce * turn.ctas) {
    const int tiles = group_size<kTilesAtOnce>(first, matrix, turn);
    for (int block = 0; block < matrix.blocks; block += kWorkerWarps) {
      const int bytes = min(kWorkerWarps, matrix.blocks - block) * kBlockBytes;
      const auto* from = static_cast<const std::byte*>(matrix.data) + block * kBlockBytes;
#pragma unroll 1
      for (int i = 0; i < tiles; ++i) ring.push(from + (first + i * turn.ctas) * tile_bytes, bytes);
    }
  }
}

__device__ __forceinline__ void load_cache(RingWriter& ring, const void* cache, int window,
                                           const DecodeArguments& arguments, const Row* rows,
                                           Turn turn) {
  const Workspace& space = arguments.space;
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
        ring.push(static_cast<const uint16_t*>(cache) + head + slab * kSlabElements,
                  tokens * kLineBytes);
      }
    }
  };
  for_each_attention_item(space, rows, arguments.row_count, window, turn, load_item);
}

template <int kTilesAtOnce>
__device__ __forceinline__ void run_loader(const DecodeArguments& arguments) {
  RingWriter ring(arguments.ring);
  for_each_op(arguments.ops, arguments.op_count, [&](const Op& op, Turn turn) {
    ring.start_op();
    if (op.kind == OpKind::kLinear) {
      load_matrix<kTilesAtOnce>(ring, op.linear.matrix, turn);
    } else if (op.kind == OpKind::kAttention) {
      load_cache(ring, op.attention.cache, op.attention.window, arguments, decode_shared().rows,
                 turn);
    }
  });
  ring.wait_until_in_flight(0);
}

}  // namespace warpfuse::cuda
