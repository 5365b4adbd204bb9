// The two ways in which a warp gets the B operands for its block of each round.
#pragma once

#include "cuda/decode/worker.cuh"
#include "cuda/ptx/mma.cuh"

namespace warpfuse::cuda {

// 8 rows by 64 columns: quarters 2s and 2s + 1 serve MMA step s.
struct BandOperand {
  ptx::Fragment half[2];

  __device__ __forceinline__ uint32_t quarter(int index) const {
    return half[index / 4].quarter[index % 4];
  }
};

// The prologue left whole rows in shared memory.
class ResidentActivations {
 public:
  __device__ __forceinline__ ResidentActivations(const Worker& worker, int pitch)
      : address_(ptx::shared_address(worker.shared.linear.activations) +
                 min(Worker::lane() % 8, worker.row_count - 1) * pitch * 2 +
                 Worker::warp() * kLineBytes + Worker::lane() / 8 * 16) {}

  __device__ __forceinline__ void start() const {}

  __device__ __forceinline__ void take(int round, BandOperand (&bands)[1]) const {
    const uint32_t address = address_ + round * kWorkerWarps * kLineBytes;
    bands[0] = {ptx::load_matrices(address), ptx::load_matrices(address + kLineBytes / 2)};
  }

 private:
  uint32_t address_;
};

// The rows are in global memory. No other warp needs this warp's columns, so it copies them through
// a queue of its own and meets nobody.
template <class T, int kBands>
class StreamedActivations {
 public:
  __device__ __forceinline__ StreamedActivations(const Worker& worker, const LinearOp& op)
      : rows_(worker.space.operand<T>(op.input)),
        row_count_(worker.row_count),
        columns_(op.matrix.padded_inputs()),
        queue_(ptx::shared_address(worker.shared.linear.activations) +
               Worker::warp() * kQueueBytes) {}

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
        bands[band].half[half] = ptx::load_matrices(address(
            round, band * kBandRows + Worker::lane() % 8, half * 32 + Worker::lane() / 8 * 8));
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
    const int start = (round * kWorkerWarps + Worker::warp()) * kBlockColumns;
    const int column = Worker::lane() % 8 * 8;
#pragma unroll
    for (int sweep = 0; sweep < kRows / 4; ++sweep) {
      const int row = sweep * 4 + Worker::lane() / 8;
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
