// A Linear in decode. Weights are the MMA's A operand and rows its B operand, in bands of 8, so one
// row costs the same instructions as eight and is summed in the same order as any of 32.
#pragma once

#include "cuda/decode/activations.cuh"
#include "cuda/decode/prologue.cuh"
#include "cuda/stages/epilogue.cuh"

namespace warpfuse::cuda {

// One group of tiles, from the ring to the epilogue. In the epilogue a warp takes a row of each
// band and a lane takes a pair. The constructor fetches what that needs: the values that it reads
// were written at least two ops ago.
template <class T, int kBands>
class GroupProduct {
 public:
  __device__ __forceinline__ GroupProduct(Worker& worker, const LinearOp& op, TileGroup group)
      : worker_(worker), op_(op), group_(group), epilogue_(op, worker.space, lanes_pair()) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int row = band * kBandRows + Worker::warp();
      if (finishes(row)) targets_[band] = epilogue_.prepare(row, worker.shared.rows[row]);
    }
  }

  template <class Activations>
  __device__ __forceinline__ void run(const Activations& activations) {
    float sums[kGroupTiles][kBands][4] = {};
    const int blocks = op_.matrix.blocks;
    activations.start();
    for (int round = 0; round * kWorkerWarps < blocks; ++round) {
      const bool has_block = round * kWorkerWarps + Worker::warp() < blocks;
      BandOperand bands[kBands];
      if (has_block) activations.take(round, bands);
#pragma unroll
      for (int tile = 0; tile < kGroupTiles; ++tile) {
        if (tile >= group_.count) break;
        const uint32_t block = worker_.ring.acquire();
        if (has_block) multiply(sums[tile], block, bands);
        worker_.ring.release();
      }
    }
    STAMP(worker_, 3);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if (band * kBandRows >= worker_.row_count) break;
      if (band > 0 || group_.first != worker_.turn.rank) WorkerBarrier::sync();
      publish(sums, band);
      WorkerBarrier::sync();
      if (finishes(band * kBandRows + Worker::warp())) epilogue_.finish(targets_[band], total());
    }
  }

 private:
  static_assert(kGroupTiles * kTilePairs == 32 && kBandRows == kWorkerWarps);

  // A tile beyond the group is beyond the matrix too.
  __device__ __forceinline__ int lanes_pair() const {
    const int tile = group_.first + Worker::lane() / kTilePairs * worker_.turn.ctas;
    return tile * kTilePairs + Worker::lane() % kTilePairs;
  }

  __device__ __forceinline__ bool finishes(int row) const {
    return row < worker_.row_count && epilogue_.exists();
  }

  __device__ __forceinline__ static void multiply(float (&sums)[kBands][4], uint32_t block,
                                                  const BandOperand (&bands)[kBands]) {
    ptx::Fragment weights[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) weights[step] = ptx::load_fragment(block, step);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        ptx::mma<T>(sums[band], weights[step], bands[band].quarter(2 * step),
                    bands[band].quarter(2 * step + 1));
      }
    }
  }

  __device__ __forceinline__ void publish(const float (&sums)[kGroupTiles][kBands][4],
                                          int band) const {
    auto& rows = worker_.shared.linear.sums[Worker::warp()];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = Worker::lane() % 4 * 2 + i;
      if (band * kBandRows + row >= worker_.row_count) break;
#pragma unroll
      for (int tile = 0; tile < kGroupTiles; ++tile) {
        rows[row][tile * kTilePairs + Worker::lane() / 4] = {sums[tile][band][i],
                                                             sums[tile][band][i + 2]};
      }
    }
  }

  __device__ __forceinline__ float2 total() const {
    float2 total = {};
#pragma unroll
    for (const auto& rows : worker_.shared.linear.sums) {
      const float2 part = rows[Worker::warp()][Worker::lane()];
      total = {total.x + part.x, total.y + part.y};
    }
    return total;
  }

  Worker& worker_;
  const LinearOp& op_;
  const TileGroup group_;
  const PairEpilogue<T> epilogue_;
  PairTarget targets_[kBands] = {};
};

// `make_input` runs once the first group has asked for its epilogue's operands.
template <class T, int kBands, class Activations, class MakeInput>
__device__ __forceinline__ void run_groups(Worker& worker, const LinearOp& op,
                                           const Activations& activations, MakeInput make_input) {
  TileGroup group = first_group(op.matrix, worker.turn);
  do {
    GroupProduct<T, kBands> product(worker, op, group);
    if (group.first == worker.turn.rank) {
      make_input();
      STAMP(worker, 2);
    }
    if (group.count > 0) product.run(activations);
    group = next_group(group, op.matrix, worker.turn);
  } while (group.count > 0);
}

template <class T, int kSlabs, int kBands>
__device__ __forceinline__ void run_linear(Worker& worker, const LinearOp& op) {
  Prologue<T, kSlabs> prologue(worker, op);
  if constexpr (kBands == 1) {
    if (prologue.resident()) {
      if (worker.turn.rank >= op.matrix.tiles) return;
      return run_groups<T, 1>(worker, op, ResidentActivations(worker, prologue.resident_pitch()),
                              [&] { prologue.run_resident(); });
    }
  }
  prologue.run_across_grid();
  run_groups<T, kBands>(worker, op, StreamedActivations<T, kBands>(worker, op), [] {});
}

}  // namespace warpfuse::cuda
