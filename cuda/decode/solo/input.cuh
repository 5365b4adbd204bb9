// A Linear's input for one row. Every CTA makes all of it for itself in shared memory, each warp
// the blocks that it multiplies.
#pragma once

#include "cuda/decode/product.cuh"
#include "cuda/decode/solo/mailbox.cuh"
#include "cuda/stages/norm.cuh"

namespace warpfuse::cuda {

template <class T>
class SoloInput {
 public:
  // Waits for the op before.
  __device__ __forceinline__ static void receive(SoloWorker& worker, const LinearOp& op) {
    if (op.has_norm()) {
      normalise(worker, op);
    } else {
      copy(worker, op);
    }
    __syncwarp();
  }

  // All 8 rows of the band are the one row.
  __device__ __forceinline__ static BandOperand band(int round) {
    const uint32_t address = ptx::shared_address(input()) + round * kRoundBytes +
                             warp_index() * kLineBytes + lane_index() / 8 * 16;
    return {ptx::load_matrices(address), ptx::load_matrices(address + kLineBytes / 2)};
  }

 private:
  static constexpr int kRoundBytes = kWorkerWarps * kLineBytes;
  static_assert(kNormThreads == kWorkerThreads);

  __device__ __forceinline__ static std::byte* input() {
    return reinterpret_cast<std::byte*>(&decode_shared()) + kSoloInputOffset;
  }

  __device__ __forceinline__ static void normalise(SoloWorker& worker, const LinearOp& op) {
    DecodeShared& shared = decode_shared();
    with_norm_width(worker.space.hidden_pitch, [&]<int kQuads>() {
      RowNorm<kQuads>(op, worker.space)
          .template apply<WorkerBarrier>(0, reinterpret_cast<T*>(input()), shared.norm_sums,
                                         worker.handoff);
    });
  }

  __device__ __forceinline__ static void copy(SoloWorker& worker, const LinearOp& op) {
    constexpr int kSweepBytes = kWorkerThreads * 16;
    constexpr int kFewSweeps = 2;   // spares small models the instructions of empty sweeps
    constexpr int kManySweeps = 7;  // polls 14,336 inputs at once
    const int bytes = op.matrix.blocks * kLineBytes;
    const auto sweep = [&]<int kSweeps>(int start) {
      const int offset = start + lane_index() / 8 * kRoundBytes + warp_index() * kLineBytes +
                         lane_index() % 8 * 16;
      const auto* from = static_cast<const std::byte*>(op.input) + offset;
      const auto exists = [&](int i) { return offset + i * kSweepBytes < bytes; };
      uint4 pieces[kSweeps];
      worker.handoff.receive(pieces,
                             [&](int i) { return Source{from + i * kSweepBytes, exists(i)}; });
#pragma unroll
      for (int i = 0; i < kSweeps; ++i) {
        if (exists(i)) reinterpret_cast<uint4&>(input()[offset + i * kSweepBytes]) = pieces[i];
      }
    };
    if (bytes <= kFewSweeps * kSweepBytes) return sweep.template operator()<kFewSweeps>(0);
#pragma unroll 1
    for (int start = 0; start < bytes; start += kManySweeps * kSweepBytes) {
      sweep.template operator()<kManySweeps>(start);
    }
  }
};

}  // namespace warpfuse::cuda
