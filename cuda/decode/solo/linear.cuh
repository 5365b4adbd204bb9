// The workers' part of a Linear for one row: from the ring to the sums that the finisher adds up.
//
// With two warps to a scheduler, little hides a latency but the warp's own work. So blocks are
// fetched a turn ahead, the first ones before the input arrives, and the loop hardly branches.
#pragma once

#include "cuda/decode/blocks.cuh"
#include "cuda/decode/solo/finisher.cuh"
#include "cuda/decode/solo/input.cuh"

namespace warpfuse::cuda {

template <class T>
class SoloLinear {
 public:
  __device__ __forceinline__ SoloLinear(SoloWorker& worker, const LinearOp& op)
      : worker_(worker),
        op_(op),
        layout_(op.matrix.layout),
        offsets_(BlockOffsets::of(layout_)),
        rounds_(rounds_of(op.matrix)),
        own_rounds_(ceil_div(op.matrix.blocks - warp_index(), kWorkerWarps)),
        tiles_left_(ceil_div<unsigned>(op.matrix.tiles - worker.turn.rank, worker.turn.ctas)) {}

  __device__ __forceinline__ void run() {
    with_block_type<T>(layout_, [&]<class Block>() { fetch<Block>(0); });
    SoloInput<T>::receive(worker_, op_);
    with_block_type<T>(layout_, [&]<class Block>() {
#pragma unroll 1
      do {
        multiply_group<Block>();
        meet(worker_.sums_buffer);
        worker_.sums_buffer ^= 1;
      } while (tiles_left_ > 0);
    });
  }

 private:
  template <class Block>
  __device__ __forceinline__ void fetch(int round) {
    constexpr int kPerSlot = rounds_per_slot(Block::kFormat);
#pragma unroll
    for (int first = 0; first < rounds_per_turn(Block::kFormat); first += kPerSlot) {
      if (first > 0 && round + first >= rounds_) break;
      const uint32_t slot = worker_.ring.acquire();
#pragma unroll
      for (int i = 0; i < kPerSlot; ++i)
        Block::fetch(words_, slot + i * offsets_.next_round, first + i, offsets_);
      worker_.ring.release();
    }
  }

  // A tile's last turn may lack some of this warp's blocks. It multiplies stale memory all the
  // same, which costs less than a branch, and drops the product.
  template <class Block>
  __device__ __forceinline__ void multiply_group() {
    constexpr int kRounds = rounds_per_turn(Block::kFormat);
    const int later_tiles = max(tiles_left_ - kGroupTiles, 0);
    uint32_t next_sums = ptx::shared_address(
        &decode_shared().work.solo_sums[worker_.sums_buffer][warp_index()][lane_index() / 4]);
    int round = 0;
    BandSums sums = {{0, 0, 0, 0}};
#pragma unroll 1
    do {
      typename Block::Product products[kRounds];
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        products[i] = Block(words_, i).times(SoloInput<T>::band(round + i));
      }
      const bool ends_tile = round + kRounds >= rounds_;
      tiles_left_ -= ends_tile;
      if (tiles_left_ > 0) fetch<Block>(ends_tile ? 0 : round + kRounds);
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        if (round + i < own_rounds_) products[i].add_to(sums);
      }

      const float2 pair = sums.pair(0);
      ptx::store_shared_if(ends_tile && lane_index() % 4 == 0, next_sums,
                           {pair.x * Block::kSumsFactor, pair.y * Block::kSumsFactor});
      round += kRounds;
      if (ends_tile) sums = {{0, 0, 0, 0}}, round = 0, next_sums += kTilePairs * sizeof(float2);
    } while (tiles_left_ > later_tiles);
  }

  SoloWorker& worker_;
  const LinearOp& op_;
  const TileLayout layout_;
  const BlockOffsets offsets_;
  const int rounds_;
  const int own_rounds_;  // in which this warp has a block
  int tiles_left_;        // of this CTA
  StoredWords words_ = {};
};

template <class T>
__device__ __forceinline__ void run_linear(SoloWorker& worker, const LinearOp& op) {
  if (worker.turn.rank < op.matrix.tiles) SoloLinear<T>(worker, op).run();
}

}  // namespace warpfuse::cuda
