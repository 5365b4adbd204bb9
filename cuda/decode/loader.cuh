// The loader warp. It streams all that its CTA will read, in order, and waits only for free slots,
// so memory stays busy while the workers hand results from one op to the next.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/decode/ring.cuh"

namespace warpfuse::cuda {

__device__ __forceinline__ void load_matrix(RingWriter& ring, const PackedMatrix& matrix,
                                            Turn turn) {
  const size_t tile_bytes = static_cast<size_t>(matrix.blocks) * kBlockBytes;
  for (TileGroup group = first_group(matrix, turn); group.count > 0;
       group = next_group(group, matrix, turn)) {
    for (int block = 0; block < matrix.blocks; block += kWorkerWarps) {
      const int bytes = min(kWorkerWarps, matrix.blocks - block) * kBlockBytes;
      const auto* from = static_cast<const std::byte*>(matrix.data) + block * kBlockBytes;
      for (int i = 0; i < group.count; ++i) {
        ring.push(from + (group.first + i * turn.ctas) * tile_bytes, bytes);
      }
    }
  }
}

__device__ __forceinline__ void load_cache(RingWriter& ring, const AttentionOp& op,
                                           const DecodeArguments& arguments, const Row* rows,
                                           Turn turn) {
  const Workspace& space = arguments.space;
  const auto load_item = [&](const AttentionItem& item) {
    const Row& row = rows[item.row];
    const int lanes_index = min(item.first_page + static_cast<int>(threadIdx.x % 32), item.last_page);
    const int lanes_page = __ldg(space.pages_of(row.slot) + lanes_index);
    for (int index = item.first_page; index <= item.last_page; ++index) {
      const int page = __shfl_sync(kAllLanes, lanes_page, index - item.first_page);
      const int tokens = min(max(first_fresh_block(row) - index * kPageTokens, 0), kPageTokens);
      const auto* head = static_cast<const uint16_t*>(op.cache) +
                         space.cache.head_start(page, item.kv_head, KeyOrValue::kKey);
      for (int slab = 0; slab < 2 * space.cache.slabs; ++slab) {
        ring.push(head + slab * kSlabElements, tokens * kLineBytes);
      }
    }
  };
  for_each_attention_item(space, rows, arguments.row_count, op.window, turn, load_item);
}

__device__ __forceinline__ void run_loader(const DecodeArguments& arguments, DecodeShared& shared) {
  // The start of an Op, which is all that the loader needs.
  struct alignas(16) Header {
    OpKind kind;
    int first_cta;
    union {
      PackedMatrix matrix;
      AttentionOp attention;
    };
  };
  static_assert(offsetof(Header, matrix) == offsetof(Op, linear.matrix));
  const auto header = [&](int index) {
    return *reinterpret_cast<const Header*>(arguments.ops + min(index, arguments.op_count - 1));
  };

  RingWriter ring(shared, arguments.ring_slots, arguments.slots_in_flight, arguments.spin_limit);
  Header next = header(0);
  for (int index = 0; index < arguments.op_count; ++index) {
    const Header op = next;
    next = header(index + 1);
    const Turn turn = Turn::of(blockIdx.x, gridDim.x, op.first_cta);
    if (op.kind == OpKind::kLinear) load_matrix(ring, op.matrix, turn);
    if (op.kind == OpKind::kAttention) load_cache(ring, op.attention, arguments, shared.rows, turn);
  }
  ptx::commit_copies();
  ptx::wait_copies<0>();
}

}  // namespace warpfuse::cuda
