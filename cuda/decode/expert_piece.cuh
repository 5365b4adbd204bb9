// A piece of a chain of an expert's tile, on its way through the ring. One row and a batch both
// multiply it here, which gives them the same bits.
#pragma once

#include <utility>

#include "cuda/common/ptx/copy.cuh"
#include "cuda/decode/block_product.cuh"

namespace warpfuse::cuda {

// The loader's lane w copies the piece of worker w, from `first_block` of a tile, out of the
// `blocks` that are left.
__device__ __forceinline__ ptx::LaneCopy copy_of_piece(const TileLayout& layout,
                                                       const std::byte* tile, int first_block,
                                                       int blocks) {
  const int most = iterations_per_buffer(layout);
  const bool copies = lane_index() < kWorkerWarps && blocks > 0;
  return {tile + layout.scales_offset(first_block), lane_index() * layout.bytes(most),
          copies ? layout.bytes(min(blocks, most)) : 0};
}

// Some consecutive blocks of a worker's piece, dequantised in registers.
template <class Block, int kCount = piece_blocks(Block::kType)>
class PieceBlocks {
 public:
  __device__ __forceinline__ PieceBlocks(const TileLayout& layout, uint32_t buffer, int first = 0)
      : PieceBlocks(load(layout, buffer, first), first, std::make_integer_sequence<int, kCount>()) {
  }

  // `inputs(i)` gives the RowFragments for block i of the piece, and the chain has `blocks` from
  // the piece's first on. Any past those multiply stale memory, which costs less than a branch, and
  // their products are dropped.
  template <class Inputs>
  __device__ __forceinline__ void add_to(Accumulator& sums, int blocks, Inputs inputs) const {
    typename Block::Product products[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) products[i] = blocks_[i].times(inputs(first_ + i));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first_ + i == 0 || first_ + i < blocks) products[i].add_to(sums);
    }
  }

 private:
  __device__ __forceinline__ static WeightFragments load(const TileLayout& layout, uint32_t buffer,
                                                         int first) {
    const int start = warp_index() * layout.bytes(piece_blocks(Block::kType));
    WeightFragments stored;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Block::load(stored, buffer, i,
                  {.codes = start + layout.block_offset(first + i) + lane_index() * 16,
                   .scales = start + layout.scales_offset(first + i) + lane_index() / 4 * 8,
                   .last_set = layout.last_set()});
    }
    return stored;
  }

  template <int... kIndex>
  __device__ __forceinline__ PieceBlocks(const WeightFragments& stored, int first,
                                         std::integer_sequence<int, kIndex...>)
      : first_(first), blocks_{Block(stored, kIndex)...} {}

  int first_;
  Block blocks_[kCount];
};

}  // namespace warpfuse::cuda
