// A Linear for a batch, whose rows are too long for shared memory and stream from L2.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/decode/block_product.cuh"
#include "cuda/decode/grid_barrier.cuh"
#include "cuda/decode/shared_norm.cuh"

namespace warpfuse::cuda {

inline constexpr int kRowTiles = DecodeShared::kBatchRows / kMmaRows;
inline constexpr int kReducedRowTiles = DecodeShared::kReducedRowTiles;

struct BatchWorker : WorkerBase {
  static constexpr int kMostFresh = DecodeShared::kBatchRows;  // rows of one sequence

  using WorkerBase::WorkerBase;

  GridBarrier handoff;
};

// A warp's B fragments for each K iteration. No other warp needs its columns, so it copies them
// through a buffer of its own, and needs no barrier.
template <class T>
class StreamedActivations {
 public:
  __device__ __forceinline__ StreamedActivations(const WorkerBase& worker, const LinearOp& op)
      : op_(op), row_count_(worker.row_count) {
    request(op.matrix.blocks);
  }

  // Those of the next K iteration. The buffer is free for request() from then on.
  __device__ __forceinline__ void take(RowFragments (&rows)[kRowTiles]) const {
    ptx::cp_async_wait<0>();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t first = address(lane_index() % 8, half * 32 + lane_index() / 8 * 8);
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i)
        rows[i].half[half] = ptx::ldmatrix(first + i * kRowTileBytes);
    }
    __syncwarp();
  }

  // For the K iteration from which so many blocks are left. It works the addresses out anew, since
  // the sums leave no registers for them.
  __device__ __forceinline__ void request(int blocks_left) const {
    const unsigned pitch = op_.matrix.padded_inputs();
    const T* from = op_.operand<T>() + (own_row() * pitch + pitch + own_column() -
                                        (blocks_left - warp_index()) * kBlockColumns);
    const int own_rows = warp_index() < blocks_left ? row_count_ - own_row() : 0;
#pragma unroll
    for (int i = 0; i < DecodeShared::kBatchRows / kCopyRows; ++i) {
      const uint32_t to =
          address(i % 2 * kCopyRows + own_row(), own_column()) + i / 2 * kRowTileBytes;
      if (i * kCopyRows < own_rows)
        ptx::cp_async_16(to, from + widening_multiply(i * kCopyRows, pitch));
    }
    ptx::cp_async_commit();
  }

 private:
  static constexpr int kRowTileBytes = kMmaRows * kBlockRowBytes;
  static constexpr int kCopyRows = 4;  // that the warp copies with one instruction

  __device__ __forceinline__ static int own_row() { return lane_index() / 8; }
  __device__ __forceinline__ static int own_column() { return lane_index() % 8 * 8; }

  __device__ __forceinline__ static uint32_t address(int row, int column) {
    return ptx::shared_address(decode_shared().batch.inputs[warp_index()]) +
           2 * index_in_block(row, column);
  }

  const LinearOp& op_;
  const int row_count_;
};

// One group of tiles, from the ring to the epilogue.
template <class T, unsigned kStored>
class TileGroupProduct {
 public:
  __device__ __forceinline__ TileGroupProduct(BatchWorker& worker, const LinearOp& op, int first)
      : worker_(worker),
        op_(op),
        first_(first),
        tiles_(tiles_in_group(first, op.matrix, worker.cta)) {}

  __device__ __forceinline__ void run() {
    with_block_type<T, kStored>(op_.matrix.layout, [&]<class Block>() { mainloop<Block>(); });
    run_epilogue();
  }

 private:
  static constexpr int kTiles = kGroupTiles;
  static_assert(kTiles * kTilePairs == 32 && kMmaRows == kWorkerWarps);

  // The sums and the rows take most of the registers, so a warp has one tile's block at a time.
  template <class Block>
  __device__ __forceinline__ void mainloop() {
    constexpr int kPerBuffer = iterations_per_buffer(Block::kType);
    const BlockOffsets offsets = BlockOffsets::of(op_.matrix.layout);
    const StreamedActivations<T> activations(worker_, op_);
#pragma unroll 1
    for (int left = op_.matrix.blocks; left > 0; left -= kWorkerWarps) {
      RowFragments rows[kRowTiles];
      activations.take(rows);
      activations.request(left - kWorkerWarps);
      uint32_t buffer = 0;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (tile > 0 && tile >= tiles_) break;

        // Load the weights, and free their buffer before the last of them are used
        if (tile % kPerBuffer == 0) buffer = worker_.ring.acquire();
        WeightFragments stored;
        // Not by `offsets.next_iteration`, for which sm_120 has no register
        const int place = tile % kPerBuffer * op_.matrix.layout.bytes(kWorkerWarps);
        Block::load(stored, buffer + place, 0, offsets);
        if ((tile + 1) % kPerBuffer == 0 || tile + 1 == tiles_) worker_.ring.release();
        if (warp_index() < left) multiply(Block(stored, 0), tile, rows);
      }
    }
#pragma unroll
    for (int i = 0; i < kRowTiles * kTiles; ++i)
      sums_[i / kTiles][i % kTiles] *= Block::kSumsFactor;
  }

  template <class Block>
  __device__ __forceinline__ void multiply(const Block& weights, int tile,
                                           const RowFragments (&rows)[kRowTiles]) {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      const bool is_empty = i * kMmaRows >= worker_.row_count;
      if constexpr (kBranchesPerProduct<Block>) {
        if (is_empty) continue;  // after a `break`, row tiles would share scales, in registers
      } else {
        if (is_empty && i == kRowTiles / 2) break;
      }
      weights.times(rows[i]).add_to(sums_[i][tile]);
    }
  }

  __device__ __forceinline__ int own_tile() const {
    return min(lane_index() / kTilePairs, tiles_ - 1);
  }

  // A warp takes a row of each row tile, and a lane takes a pair.
  __device__ __forceinline__ void run_epilogue() const {
    // Start the epilogue's loads, which arrive during the reduction. Spare lanes repeat the last
    // tile, so the warp sends as a whole
    const int pair =
        (first_ + own_tile() * worker_.cta.ctas) * kTilePairs + lane_index() % kTilePairs;
    const PairEpilogue<T> epilogue(op_, pair);

    PairTarget targets[kRowTiles];
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      const int row = min(i * kMmaRows + warp_index(), worker_.row_count - 1);
      targets[i] = epilogue.prepare(row, decode_shared().rows[row], worker_.handoff);
    }

    // Add up the warps' sums. Left undefined, skipped totals would hold registers all through the
    // loop
    float2 totals[kRowTiles] = {};
#pragma unroll
    for (int first = 0; first < kRowTiles; first += kReducedRowTiles) {
      if (first * kMmaRows < worker_.row_count) reduce(first, totals);
    }
    WorkerBarrier::sync();  // before the next group copies its inputs

#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      if (i * kMmaRows + warp_index() < worker_.row_count)
        epilogue.finish(targets[i], totals[i], worker_.handoff);
    }
  }

  // For some row tiles, through the memory of the inputs.
  __device__ __forceinline__ void reduce(int first, float2 (&totals)[kRowTiles]) const {
    auto& shared = decode_shared().batch.sums;
    WorkerBarrier::sync();
#pragma unroll
    for (int i = 0; i < kReducedRowTiles * kTiles * 2; ++i) {
      const int row_tile = i / 2 / kTiles, tile = i / 2 % kTiles;
      shared[row_tile][warp_index()][lane_index() % 4 * 2 + i % 2]
            [tile * kTilePairs + lane_index() / 4] = sums_[first + row_tile][tile].pair(i % 2);
    }
    WorkerBarrier::sync();
#pragma unroll
    for (int i = 0; i < kReducedRowTiles; ++i) {
      totals[first + i] = add_chains(
          k_splits(op_.matrix), [] {},
          [&](int warp) {
            return shared[i][warp][warp_index()]
                         [own_tile() * kTilePairs + lane_index() % kTilePairs];
          });
    }
  }

  BatchWorker& worker_;
  const LinearOp& op_;
  const int first_;
  const int tiles_;
  Accumulator sums_[kRowTiles][kTiles] = {};
};

template <class T, unsigned kFeatures>
__device__ __forceinline__ void run_op(BatchWorker& worker, const LinearOp& op) {
  if (op.has_norm() && !op.is_normed) normalise_rows<T>(worker, op);
  worker.handoff.wait();
  for (int first = worker.cta.rank; first < op.matrix.tiles;
       first += kGroupTiles * worker.cta.ctas) {
    TileGroupProduct<T, stored_types(kFeatures)>(worker, op, first).run();
  }
}

}  // namespace warpfuse::cuda
