// How a warp gets the B operands for its block of each round.
#pragma once

#include "cuda/decode/product.cuh"
#include "cuda/decode/worker.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/stages/epilogue.cuh"

namespace warpfuse::cuda {

// The rows are in global memory. No other warp needs this warp's columns, so it copies them through
// a queue of its own and meets nobody.
template <class T, int kBands>
class StreamedActivations {
 public:
  __device__ __forceinline__ StreamedActivations(const WorkerBase& worker, const LinearOp& op)
      : sweep_bytes_(kSweepRows * sizeof(T) * op.matrix.padded_inputs()),
        next_(reinterpret_cast<const std::byte*>(worker.space.operand<T>(op) +
                                                 own_row() * op.matrix.padded_inputs() +
                                                 warp_index() * kBlockColumns + own_column())),
        own_rows_(worker.row_count - own_row()),
        blocks_left_(op.matrix.blocks - warp_index()),
        queue_(ptx::shared_address(decode_shared().batch.queues) + warp_index() * kQueueBytes) {
#pragma unroll
    for (int round = 0; round < kDepth; ++round) request();
  }

  // Those of the next round. Their place in the queue is free for request() from then on.
  __device__ __forceinline__ void take(BandOperand (&bands)[kBands]) const {
    ptx::wait_copies<kDepth - 1>();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t first = address(lane_index() % 8, half * 32 + lane_index() / 8 * 8);
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        bands[band].half[half] = ptx::load_matrices(first + band * kBandBytes);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void request() {
    if (blocks_left_ <= 0) own_rows_ = 0;
#pragma unroll
    for (unsigned sweep = 0; sweep < kRows / kSweepRows; ++sweep) {
      const uint32_t to =
          address(sweep % 2 * kSweepRows + own_row(), own_column()) + sweep / 2 * kBandBytes;
      if (static_cast<int>(sweep * kSweepRows) < own_rows_)
        ptx::copy_16(to, next_ + widening_multiply(sweep, sweep_bytes_));
    }
    ptx::commit_copies();
    next_ += kWorkerWarps * kLineBytes;
    blocks_left_ -= kWorkerWarps;
    place_ = (place_ + kRows * kLineBytes) % kQueueBytes;
  }

 private:
  static constexpr int kRows = kBands * kBandRows;
  static constexpr int kDepth = kPassRows / kRows;
  static constexpr int kBandBytes = kBandRows * kLineBytes;
  static constexpr int kSweepRows = 4;  // that the warp copies at once

  __device__ __forceinline__ static int own_row() { return lane_index() / 8; }
  __device__ __forceinline__ static int own_column() { return lane_index() % 8 * 8; }

  __device__ __forceinline__ uint32_t address(int row, int column) const {
    return queue_ + place_ + 2 * index_in_block(row, column);
  }

  const unsigned sweep_bytes_;
  const std::byte* next_;
  int own_rows_;
  int blocks_left_;
  const uint32_t queue_;
  unsigned place_ = 0;
};

}  // namespace warpfuse::cuda
