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
    const StreamedActivations<T, kBands> activations(worker_, op_);
    activations.start();
    with_block_type<T>(op_.matrix.layout, [&]<class Block>() { accumulate<Block>(activations); });
    finish();
  }

 private:
  static constexpr int kTiles = kGroupTiles;
  static_assert(kTiles * kTilePairs == 32 && kBandRows == kWorkerWarps);

  template <class Block>
  __device__ __forceinline__ void accumulate(const StreamedActivations<T, kBands>& activations) {
    constexpr int kPerSlot = rounds_per_slot(Block::kFormat);
    const BlockOffsets offsets = BlockOffsets::of(op_.matrix.layout);
    const int blocks = op_.matrix.blocks;
    for (int round = 0; round * kWorkerWarps < blocks; ++round) {
      const bool has_block = round * kWorkerWarps + warp_index() < blocks;
      BandOperand bands[kBands];
      if (has_block) activations.take(round, bands);
#pragma unroll
      for (int first = 0; first < kTiles; first += kPerSlot) {
        if (first >= tiles_) break;
        const uint32_t slot = worker_.ring.acquire();
#pragma unroll
        for (int i = 0; i < kPerSlot; ++i) {
          if (!has_block || first + i >= tiles_) break;
          StoredWords words;
          Block::fetch(words, slot + i * offsets.next_round, 0, offsets);
          const Block weights(words, 0);
#pragma unroll
          for (int band = 0; band < kBands; ++band) {
            weights.times(bands[band]).add_to(sums_[band][first + i]);
          }
        }
        worker_.ring.release();
      }
    }
#pragma unroll
    for (int i = 0; i < kBands * kTiles; ++i) sums_[i / kTiles][i % kTiles] *= Block::kSumsFactor;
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

    auto& shared = decode_shared().batch.sums;
    const auto part = [&](int warp) { return shared[warp][warp_index()][lane_index()]; };
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if (band * kBandRows >= worker_.row_count) break;
      WorkerBarrier::sync();
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        shared[warp_index()][lane_index() % 4 * 2 + i % 2][i / 2 * kTilePairs + lane_index() / 4] =
            sums_[band][i / 2].pair(i % 2);
      }
      WorkerBarrier::sync();
      if (tile < tiles_ && band * kBandRows + warp_index() < worker_.row_count) {
        epilogue.finish(targets[band], add_warps<kWorkerWarps>(part), worker_.handoff);
      }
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
