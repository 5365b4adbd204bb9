// A piece of a chain of an expert's tile, on its way through the ring. One row and a batch both
// multiply it here, which gives them the same bits.
#pragma once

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

// A worker's piece, in registers. A chain's last one may be short. It multiplies stale memory all
// the same, which costs less than a branch, and drops those products.
template <class Block>
class ExpertPiece {
 public:
  static constexpr int kBlocks = piece_blocks(Block::kType);

  __device__ __forceinline__ ExpertPiece(const TileLayout& layout, uint32_t buffer)
      : ExpertPiece(load(layout, buffer), std::make_integer_sequence<int, kBlocks>()) {}

  // `inputs(i)` gives the RowFragments for block i of the piece, and `blocks` are left in the
  // chain.
  template <class Inputs>
  __device__ __forceinline__ void add_to(Accumulator& sums, int blocks, Inputs inputs) const {
    typename Block::Product products[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) products[i] = blocks_[i].times(inputs(i));
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (i == 0 || i < blocks) products[i].add_to(sums);
    }
  }

 private:
  __device__ __forceinline__ static WeightFragments load(const TileLayout& layout,
                                                         uint32_t buffer) {
    constexpr int kPairScaleBytes = Block::kType == QuantType::kMxfp4 ? 4 : 8;
    const int start = warp_index() * layout.bytes(kBlocks);
    WeightFragments stored;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      Block::load(stored, buffer, i,
                  {.codes = start + layout.block_offset(i) + lane_index() * 16,
                   .scales = start + layout.scales_offset(i) + lane_index() / 4 * kPairScaleBytes});
    }
    return stored;
  }

  template <int... kIndex>
  __device__ __forceinline__ ExpertPiece(const WeightFragments& stored,
                                         std::integer_sequence<int, kIndex...>)
      : blocks_{Block(stored, kIndex)...} {}

  Block blocks_[kBlocks];
};

}  // namespace warpfuse::cuda
