// A Linear for up to kBands bands of rows, which are too long for shared memory and stream from L2.
#pragma once

#include "cuda/decode/batch/activations.cuh"
#include "cuda/decode/batch/grid_barrier.cuh"
#include "cuda/decode/blocks.cuh"
#include "cuda/stages/epilogue.cuh"
#include "cuda/stages/norm.cuh"

namespace warpfuse::cuda {

// One group of tiles, from the ring to the epilogue. There a warp takes a row of each band, and a
// lane takes a pair.
template <class T, int kBands>
class GroupProduct {
 public:
  __device__ __forceinline__ GroupProduct(BatchWorker<kBands>& worker, const LinearOp& op,
                                          int first)
      : worker_(worker),
        op_(op),
        first_(first),
        tiles_(group_size<kTiles>(first, op.matrix, worker.turn)) {}

  __device__ __forceinline__ void run() {
    with_block_type<T>(op_.matrix.layout, [&]<class Block>() { accumulate<Block>(); });
    finish();
  }

 private:
  static constexpr int kTiles = kGroupTiles;
  static_assert(kTiles * kTilePairs == 32 && kBandRows == kWorkerWarps);

  // With two warps to a scheduler, only a warp's own products hide each other's latency. So it
  // takes two tiles without a branch. The second may not exist, and its sums are then dropped.
  template <class Block>
  __device__ __forceinline__ void accumulate() {
    constexpr int kPerSlot = rounds_per_slot(Block::kFormat);
    const BlockOffsets offsets = BlockOffsets::of(op_.matrix.layout);
    StreamedActivations<T, kBands> activations(worker_, op_);
#pragma unroll 1
    for (int left = op_.matrix.blocks; left > 0; left -= kWorkerWarps) {
      BandOperand bands[kBands];
      activations.take(bands);
      StoredWords words = {};
#pragma unroll
      for (int first = 0; first < kTiles; first += 2) {
        if (first > 0 && first >= tiles_) break;
#pragma unroll
        for (int tile = first; tile < first + 2; ++tile) {
          if (tile % kPerSlot != 0 || (tile > first && tile >= tiles_)) continue;
          const uint32_t slot = worker_.ring.acquire();
#pragma unroll
          for (int i = 0; i < kPerSlot; ++i)
            Block::fetch(words, slot + i * offsets.next_round, place_of<Block>(tile + i), offsets);
          worker_.ring.release();
        }
        if (first == 0) activations.request();
        if (warp_index() >= left) continue;
        multiply<Block>(words, first, bands);
      }
    }
#pragma unroll
    for (int i = 0; i < kBands * kTiles; ++i) sums_[i / kTiles][i % kTiles] *= Block::kSumsFactor;
  }

  // Among the stored words, which hold a slot or two tiles.
  template <class Block>
  __device__ static constexpr int place_of(int tile) {
    return Block::kFormat == Codes::kInt4 ? tile : tile % 2;
  }

  template <class Block>
  __device__ __forceinline__ void multiply(const StoredWords& words, int first,
                                           const BandOperand (&bands)[kBands]) {
#pragma unroll
    for (int tile = first; tile < first + 2; ++tile) {
      const Block weights(words, place_of<Block>(tile));
      typename Block::Product products[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) products[band] = weights.times(bands[band]);
#pragma unroll
      for (int band = 0; band < kBands; ++band) products[band].add_to(sums_[band][tile]);
    }
  }

  __device__ __forceinline__ void finish() const {
    const int tile = lane_index() / kTilePairs;
    const int pair = (first_ + min(tile, tiles_ - 1) * worker_.turn.ctas) * kTilePairs +
                     lane_index() % kTilePairs;
    const PairEpilogue<T> epilogue(op_, worker_.space, pair);
    PairTarget targets[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int row = min(band * kBandRows + warp_index(), worker_.row_count - 1);
      targets[band] = epilogue.prepare(row, decode_shared().rows[row], worker_.handoff);
    }

    float2 totals[kBands];
#pragma unroll
    for (int first = 0; first < kBands; first += kExchangedBands) {
      if (first * kBandRows < worker_.row_count) exchange(first, totals);
    }
    WorkerBarrier::sync();  // before the next group fills the queues
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if (tile < tiles_ && band * kBandRows + warp_index() < worker_.row_count)
        epilogue.finish(targets[band], totals[band], worker_.handoff);
    }
  }

  // Adds up the warps' sums for some bands, through the memory of the queues.
  __device__ __forceinline__ void exchange(int first, float2 (&totals)[kBands]) const {
    constexpr int kCount = kBands < kExchangedBands ? kBands : kExchangedBands;
    auto& shared = decode_shared().batch.sums;
    WorkerBarrier::sync();
#pragma unroll
    for (int i = 0; i < kCount * kTiles * 2; ++i) {
      const int band = i / 2 / kTiles, tile = i / 2 % kTiles;
      shared[band][warp_index()][lane_index() % 4 * 2 + i % 2]
            [tile * kTilePairs + lane_index() / 4] = sums_[first + band][tile].pair(i % 2);
    }
    WorkerBarrier::sync();
#pragma unroll
    for (int band = 0; band < kCount; ++band) {
      totals[first + band] = add_warps<kWorkerWarps>(
          [&](int warp) { return shared[band][warp][warp_index()][lane_index()]; });
    }
  }

  BatchWorker<kBands>& worker_;
  const LinearOp& op_;
  const int first_;
  const int tiles_;
  BandSums sums_[kBands][kTiles] = {};
};

// The CTAs share the rows, and meet again before they multiply.
template <class T, int kBands>
__device__ __forceinline__ void normalise_rows(BatchWorker<kBands>& worker, const LinearOp& op) {
  const Workspace& space = worker.space;
  for (int row = worker.turn.rank; row < worker.row_count; row += worker.turn.ctas) {
    with_norm_width(space.hidden_pitch, [&]<int kQuads>() {
      const RowNorm<kQuads> norm(op, space);
      worker.handoff.wait();
      if (row != worker.turn.rank) WorkerBarrier::sync();
      norm.template apply<WorkerBarrier>(decode_shared().rows[row].residual,
                                         static_cast<T*>(space.normed) + row * space.hidden_pitch,
                                         decode_shared().norm_sums, worker.handoff);
    });
  }
  worker.handoff.arrive();
}

template <class T, int kBands>
__device__ __forceinline__ void run_linear(BatchWorker<kBands>& worker, const LinearOp& op) {
  if (op.has_norm()) normalise_rows<T>(worker, op);
  worker.handoff.wait();
  for (int first = worker.turn.rank; first < op.matrix.tiles;
       first += kGroupTiles * worker.turn.ctas) {
    GroupProduct<T, kBands>(worker, op, first).run();
  }
}

}  // namespace warpfuse::cuda
