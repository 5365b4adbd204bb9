// How a warp gets the B operands for its block of each round.
#pragma once

#include "cuda/decode/product.cuh"
#include "cuda/decode/worker.cuh"
#include "cuda/ptx/copy.cuh"

namespace warpfuse::cuda {

// The rows are in global memory. No other warp needs this warp's columns, so it copies them through
// a queue of its own and meets nobody.
template <class T, int kBands>
class StreamedActivations {
 public:
  __device__ __forceinline__ StreamedActivations(const WorkerBase& worker, const LinearOp& op)
      : rows_(worker.space.operand<T>(op)),
        row_count_(worker.row_count),
        columns_(op.matrix.padded_inputs()),
        queue_(ptx::shared_address(decode_shared().batch.queues) + warp_index() * kQueueBytes) {}

  __device__ __forceinline__ void start() const {
#pragma unroll
    for (int round = 0; round < kDepth; ++round) request(round);
  }

  __device__ __forceinline__ void take(int round, BandOperand (&bands)[kBands]) const {
    ptx::wait_copies<kDepth - 1>();
    __syncwarp();
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        bands[band].half[half] = ptx::load_matrices(
            address(round, band * kBandRows + lane_index() % 8, half * 32 + lane_index() / 8 * 8));
      }
    }
    __syncwarp();
    request(round + kDepth);
  }

 private:
  static constexpr int kRows = kBands * kBandRows;
  static constexpr int kDepth = kPassRows / kRows;

  __device__ __forceinline__ uint32_t address(int round, int row, int column) const {
    return queue_ + 2 * index_in_block(round % kDepth * kRows + row, column);
  }

  __device__ __forceinline__ void request(int round) const {
    const int start = (round * kWorkerWarps + warp_index()) * kBlockColumns;
    const int column = lane_index() % 8 * 8;
#pragma unroll
    for (int sweep = 0; sweep < kRows / 4; ++sweep) {
      const int row = sweep * 4 + lane_index() / 8;
      if (start < columns_ && row < row_count_) {
        ptx::copy_16(address(round, row, column), rows_ + row * columns_ + start + column);
      }
    }
    ptx::commit_copies();
  }

  const T* rows_;
  int row_count_;
  int columns_;
  uint32_t queue_;
};

}  // namespace warpfuse::cuda
