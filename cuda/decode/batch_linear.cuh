// A Linear for up to kRowTiles × 8 rows, which are too long for shared memory and stream from L2.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/decode/block_product.cuh"
#include "cuda/decode/worker.cuh"

namespace warpfuse::cuda {

// A warp's B fragments for each K iteration. No other warp needs its columns, so it copies them
// through a queue of its own, and needs no barrier.
template <class T, int kRowTiles>
class StreamedActivations {
 public:
  __device__ __forceinline__ StreamedActivations(const WorkerBase& worker, const LinearOp& op)
      : copy_stride_(kCopyRows * sizeof(T) * op.matrix.padded_inputs()),
        next_(reinterpret_cast<const std::byte*>(op.operand<T>() +
                                                 own_row() * op.matrix.padded_inputs() +
                                                 warp_index() * kBlockColumns + own_column())),
        row_count_(worker.row_count),
        blocks_left_(op.matrix.blocks - warp_index()),
        queue_(ptx::shared_address(decode_shared().batch.queues) + warp_index() * kQueueBytes) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) request();
  }

  // Those of the next K iteration. Their place in the queue is free for request() from then on.
  // Copies from mailboxes are the polls: if a word is still empty, all are requested again.
  template <class Handoff>
  __device__ __forceinline__ void take(RowFragments (&rows)[kRowTiles]) {
    load(rows);
    if constexpr (Handoff::kPolls) {
      static_assert(kRowTiles == 1);
#pragma unroll 1
      while (__builtin_expect(__any_sync(kAllLanes, is_incomplete(rows[0])), false)) {
        if (__any_sync(kAllLanes, past_deadline())) return;
        request_again();
        load(rows);
      }
    }
  }

  __device__ __forceinline__ void request() {
    const int own_rows = blocks_left_ > 0 ? row_count_ - own_row() : 0;
#pragma unroll
    for (unsigned i = 0; i < kRows / kCopyRows; ++i) {
      const uint32_t to =
          address(i % 2 * kCopyRows + own_row(), own_column()) + i / 2 * kRowTileBytes;
      if (static_cast<int>(i * kCopyRows) < own_rows)
        ptx::cp_async_16(to, next_ + widening_multiply(i, copy_stride_));
    }
    ptx::cp_async_commit();
    next_ += kIterationInputBytes;
    blocks_left_ -= kWorkerWarps;
    place_ = (place_ + kRows * kBlockRowBytes) % kQueueBytes;
  }

 private:
  static constexpr int kRows = kRowTiles * kMmaRows;
  static constexpr int kDepth = kDecodeRows / kRows;
  static constexpr int kRowTileBytes = kMmaRows * kBlockRowBytes;
  static constexpr int kCopyRows = 4;  // that the warp copies with one instruction

  __device__ __forceinline__ static int own_row() { return lane_index() / 8; }
  __device__ __forceinline__ static int own_column() { return lane_index() % 8 * 8; }

  __device__ __forceinline__ uint32_t address(int row, int column) const {
    return queue_ + place_ + 2 * index_in_block(row, column);
  }

  __device__ __forceinline__ void load(RowFragments (&rows)[kRowTiles]) const {
    ptx::cp_async_wait<kDepth - 1>();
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

  // A lane has a row's words. Rows and blocks that do not exist were never copied.
  __device__ __forceinline__ bool is_incomplete(const RowFragments& rows) const {
    uint32_t highest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) highest = max(highest, rows.half[i / 4].reg[i % 4]);
    return highest == kEmptyMailbox && lane_index() / 4 < row_count_ &&
           blocks_left_ + kDepth * kWorkerWarps > 0;
  }

  __device__ __forceinline__ void request_again() {
    ptx::cp_async_wait<0>();
    next_ -= kDepth * kIterationInputBytes;
    blocks_left_ += kDepth * kWorkerWarps;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) request();
  }

  const unsigned copy_stride_;
  const std::byte* next_;
  const int row_count_;
  int blocks_left_;  // from the next request's on
  const uint32_t queue_;
  unsigned place_ = 0;
};

// One group of tiles, from the ring to the epilogue.
template <class T, class Handoff, int kRowTiles>
class TileGroupProduct {
 public:
  __device__ __forceinline__ TileGroupProduct(BatchWorker<Handoff, kRowTiles>& worker,
                                              const LinearOp& op, int first)
      : worker_(worker),
        op_(op),
        first_(first),
        tiles_(tiles_in_group(first, op.matrix, worker.cta)) {}

  __device__ __forceinline__ void run() {
    with_block_type<T>(op_.matrix.layout, [&]<class Block>() { mainloop<Block>(); });
    run_epilogue();
  }

 private:
  static constexpr int kTiles = kGroupTiles;
  static_assert(kTiles * kTilePairs == 32 && kMmaRows == kWorkerWarps);

  // With two warps to a scheduler, only a warp's own MMAs hide each other's latency. So it takes
  // two tiles without a branch. The second may not exist, and its sums are then dropped.
  template <class Block>
  __device__ __forceinline__ void mainloop() {
    constexpr int kPerBuffer = iterations_per_buffer(Block::kType);
    const BlockOffsets offsets = BlockOffsets::of(op_.matrix.layout);
    StreamedActivations<T, kRowTiles> activations(worker_, op_);
#pragma unroll 1
    for (int left = op_.matrix.blocks; left > 0; left -= kWorkerWarps) {
      RowFragments rows[kRowTiles];
      activations.template take<Handoff>(rows);
      WeightFragments stored = {};
#pragma unroll
      for (int first = 0; first < kTiles; first += 2) {
        if (first > 0 && first >= tiles_) break;

        // Load the weights, and free their buffer before they are used
#pragma unroll
        for (int tile = first; tile < first + 2; ++tile) {
          if (tile % kPerBuffer != 0 || (tile > first && tile >= tiles_)) continue;
          const uint32_t buffer = worker_.ring.acquire();
#pragma unroll
          for (int i = 0; i < kPerBuffer; ++i)
            Block::load(stored, buffer + i * offsets.next_iteration, place_of<Block>(tile + i),
                        offsets);
          worker_.ring.release();
        }

        // Ask for later activations, which arrive during the MMAs
        if (first == 0) activations.request();
        if (warp_index() >= left) continue;
        multiply<Block>(stored, first, rows);
      }
    }
#pragma unroll
    for (int i = 0; i < kRowTiles * kTiles; ++i)
      sums_[i / kTiles][i % kTiles] *= Block::kSumsFactor;
  }

  // Among the fragments, which hold a buffer or two tiles.
  template <class Block>
  __device__ static constexpr int place_of(int tile) {
    return iterations_per_buffer(Block::kType) > 2 ? tile : tile % 2;
  }

  template <class Block>
  __device__ __forceinline__ void multiply(const WeightFragments& stored, int first,
                                           const RowFragments (&rows)[kRowTiles]) {
#pragma unroll
    for (int tile = first; tile < first + 2; ++tile) {
      const Block weights(stored, place_of<Block>(tile));
      typename Block::Product products[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) products[i] = weights.times(rows[i]);
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) products[i].add_to(sums_[i][tile]);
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
    WorkerBarrier::sync();  // before the next group fills the queues

#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      if (i * kMmaRows + warp_index() < worker_.row_count)
        epilogue.finish(targets[i], totals[i], worker_.handoff);
    }
  }

  // For some row tiles, through the memory of the queues.
  __device__ __forceinline__ void reduce(int first, float2 (&totals)[kRowTiles]) const {
    constexpr int kCount = kRowTiles < kReducedRowTiles ? kRowTiles : kReducedRowTiles;
    auto& shared = decode_shared().batch.sums;
    WorkerBarrier::sync();
#pragma unroll
    for (int i = 0; i < kCount * kTiles * 2; ++i) {
      const int row_tile = i / 2 / kTiles, tile = i / 2 % kTiles;
      shared[row_tile][warp_index()][lane_index() % 4 * 2 + i % 2]
            [tile * kTilePairs + lane_index() / 4] = sums_[first + row_tile][tile].pair(i % 2);
    }
    WorkerBarrier::sync();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      totals[first + i] = add_chains(k_splits(op_.matrix), [&](int warp) {
        return shared[i][warp][warp_index()][own_tile() * kTilePairs + lane_index() % kTilePairs];
      });
    }
  }

  BatchWorker<Handoff, kRowTiles>& worker_;
  const LinearOp& op_;
  const int first_;
  const int tiles_;
  Accumulator sums_[kRowTiles][kTiles] = {};
};

// The CTAs share out the rows, so a handoff follows.
template <class T, class Handoff, int kRowTiles>
__device__ __forceinline__ void normalise_rows(BatchWorker<Handoff, kRowTiles>& worker,
                                               const LinearOp& op) {
  const int pitch = op.matrix.padded_inputs();
  for (int row = worker.cta.rank; row < worker.row_count; row += worker.cta.ctas) {
    with_norm_width(pitch, [&]<int kQuads>() {
      const RowNorm<kQuads> norm(op);
      worker.handoff.wait();
      if (row != worker.cta.rank) WorkerBarrier::sync();
      T* normed = static_cast<T*>(op.normed) + row * pitch;
      norm.template for_each_quad<WorkerBarrier>(
          worker.rows[row].residual, decode_shared().norm_sums, worker.handoff,
          [&](int i, float4 values) {
            worker.handoff.send(normed + norm.column(i), make_quad<T>(values));
          });
    });
  }
  worker.handoff.arrive();
}

template <class T, unsigned kFeatures, class Handoff, int kRowTiles>
__device__ __forceinline__ void run_op(BatchWorker<Handoff, kRowTiles>& worker,
                                       const LinearOp& op) {
  if (op.has_norm()) normalise_rows<T>(worker, op);
  worker.handoff.wait();
  for (int first = worker.cta.rank; first < op.matrix.tiles;
       first += kGroupTiles * worker.cta.ctas) {
    TileGroupProduct<T, Handoff, kRowTiles>(worker, op, first).run();
  }
}

}  // namespace warpfuse::cuda
