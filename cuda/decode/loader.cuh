// The loader warp. It streams all that its CTA will read, in order, and waits only for free slots,
// so memory stays busy while the workers hand results from one op to the next.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/decode/ring.cuh"

namespace warpfuse::cuda {

template <int kGroupTiles>
__device__ __forceinline__ void load_matrix(RingWriter& ring, const PackedMatrix& matrix,
                                            Turn turn) {
  const size_t tile_bytes = static_cast<size_t>(matrix.blocks) * kBlockBytes;
  for (int first = turn.rank; first < matrix.tiles; first += kGroupTiles * turn.ctas) {
    const int tiles = group_size<kGroupTiles>(first, matrix, turn);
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
    const int lanes_index = min(item.first_page + static_cast<int>(threadIdx.x % 32), item.last_page);
    const int lanes_page = __ldg(space.pages_of(row.slot) + lanes_index);
#pragma unroll 1
    for (int slab = 0; slab < 2 * space.cache.slabs; ++slab) {
#pragma unroll 1
      for (int index = item.first_page; index <= item.last_page; ++index) {
        const int page = __shfl_sync(kAllLanes, lanes_page, index - item.first_page);
        const int tokens = min(max(first_fresh_block(row) - index * kPageTokens, 0), kPageTokens);
        const size_t head = space.cache.head_start(page, item.kv_head, KeyOrValue::kKey);
        ring.push(static_cast<const uint16_t*>(cache) + head + slab * kSlabElements, tokens * kLineBytes);
      }
    }
  };
  for_each_attention_item(space, rows, arguments.row_count, window, turn, load_item);
}

template <int kGroupTiles>
__device__ __forceinline__ void run_loader(const DecodeArguments& arguments, DecodeShared& shared) {
  const auto fetch = [&](int index) { return arguments.ops[min(index, arguments.op_count - 1)]; };
  RingWriter ring(shared, arguments);
  Op next = fetch(0);
  for (int index = 0; index < arguments.op_count; ++index) {
    const Op op = next;
    next = fetch(index + 1);
    const Turn turn = Turn::of(blockIdx.x, gridDim.x, op.first_cta);
    ring.start_op();
    if (op.kind == OpKind::kLinear) {
      load_matrix<kGroupTiles>(ring, op.linear.matrix, turn);
    } else if (op.kind == OpKind::kAttention) {
      load_cache(ring, op.attention.cache, op.attention.window, arguments, shared.rows, turn);
    }
  }
  ptx::commit_copies();
  ptx::wait_copies<0>();
}

}  // namespace warpfuse::cuda
