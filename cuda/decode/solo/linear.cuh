// The workers' part of a Linear for one row. Every CTA makes the whole input for itself in shared
// memory, each warp the blocks that it multiplies. All that can be done before the input arrives
// is.
#pragma once

#include "cuda/decode/solo/finisher.cuh"
#include "cuda/stages/norm.cuh"

namespace warpfuse::cuda {

template <class T>
class SoloLinear {
 public:
  __device__ __forceinline__ SoloLinear(SoloWorker& worker, const LinearOp& op)
      : worker_(worker), op_(op), blocks_(op.matrix.blocks), rounds_(rounds_of(op.matrix)) {}

  __device__ __forceinline__ void run() {
    const Turn turn = worker_.turn;
    for (int first = turn.rank; first < op_.matrix.tiles; first += kGroupTiles * turn.ctas) {
      slots_left_ = group_size<kGroupTiles>(first, op_.matrix, turn) * rounds_;
      next_sums_ =
          &decode_shared().work.solo_sums[worker_.sums_buffer][warp_index()][lane_index() / 4];
      if (first == turn.rank) start();
#pragma unroll 1
      while (slots_left_ > 0) {
        const BandOperand band = load_input(round_);
        add(multiply<T>(take_weights(), band));
      }
      meet(worker_.sums_buffer);
      worker_.sums_buffer ^= 1;
    }
  }

 private:
  // Slots that wait for the input in registers: as many as fit without a spill.
#if __CUDA_ARCH__ == 900
  static constexpr int kEarlySlots = 3;
#else
  static constexpr int kEarlySlots = 2;
#endif
  static constexpr int kRoundBytes = kWorkerWarps * kLineBytes;
  static_assert(kNormThreads == kWorkerThreads);

  __device__ __forceinline__ static std::byte* input() {
    return reinterpret_cast<std::byte*>(&decode_shared()) + kSoloInputOffset;
  }

  __device__ __forceinline__ void start() {
    BlockWeights weights[kEarlySlots];
#pragma unroll
    for (int i = 0; i < kEarlySlots; ++i) {
      weights[i] = {};
      if (i < slots_left_) weights[i] = take_weights();
    }
    if (op_.has_norm()) {
      normalise_input();
    } else {
      copy_input();
    }
    __syncwarp();

    BandSums products[kEarlySlots];
    int round = 0;
#pragma unroll
    for (int i = 0; i < kEarlySlots; ++i) {
      products[i] = multiply<T>(weights[i], load_input(round));
      if (++round == rounds_) round = 0;
    }
#pragma unroll
    for (const BandSums& product : products) add(product);
  }

  __device__ __forceinline__ void normalise_input() const {
    DecodeShared& shared = decode_shared();
    with_norm_width(worker_.space.hidden_pitch, [&]<int kQuads>() {
      RowNorm<kQuads>(op_, worker_.space)
          .template apply<WorkerBarrier>(0, reinterpret_cast<T*>(input()), shared.norm_sums,
                                         worker_.handoff);
    });
  }

  __device__ __forceinline__ void copy_input() const {
    constexpr int kSweepBytes = kWorkerThreads * 16;
    constexpr int kFewSweeps = 2;   // spares small models the instructions of empty sweeps
    constexpr int kManySweeps = 7;  // polls 14,336 inputs at once
    const int bytes = blocks_ * kLineBytes;
    const auto copy = [&]<int kSweeps>(int start) {
      const int offset = start + lane_index() / 8 * kRoundBytes + warp_index() * kLineBytes +
                         lane_index() % 8 * 16;
      const auto* from = static_cast<const std::byte*>(op_.input) + offset;
      const auto exists = [&](int i) { return offset + i * kSweepBytes < bytes; };
      uint4 pieces[kSweeps];
      worker_.handoff.receive(pieces,
                              [&](int i) { return Source{from + i * kSweepBytes, exists(i)}; });
#pragma unroll
      for (int i = 0; i < kSweeps; ++i) {
        if (exists(i)) reinterpret_cast<uint4&>(input()[offset + i * kSweepBytes]) = pieces[i];
      }
    };
    if (bytes <= kFewSweeps * kSweepBytes) return copy.template operator()<kFewSweeps>(0);
#pragma unroll 1
    for (int start = 0; start < bytes; start += kManySweeps * kSweepBytes) {
      copy.template operator()<kManySweeps>(start);
    }
  }

  // A matrix's last round may have no block for this warp. It multiplies stale memory all the same,
  // which costs less than a branch, and add() drops the product.
  __device__ __forceinline__ BlockWeights take_weights() const {
    const BlockWeights weights = BlockWeights::load(worker_.ring.acquire());
    worker_.ring.release();
    return weights;
  }

  // All 8 rows of the band are the one row.
  __device__ __forceinline__ BandOperand load_input(int round) const {
    const uint32_t address = ptx::shared_address(input()) + round * kRoundBytes +
                             warp_index() * kLineBytes + lane_index() / 8 * 16;
    return {ptx::load_matrices(address), ptx::load_matrices(address + kLineBytes / 2)};
  }

  // Adds the next slot's product to its tile. Products past the group's end land on unused tiles.
  __device__ __forceinline__ void add(const BandSums& product) {
    if (round_ * kWorkerWarps + warp_index() < blocks_) {
      sums_ = {sums_.x + product.pair(0).x, sums_.y + product.pair(0).y};
    }
    --slots_left_;
    if (++round_ < rounds_) return;
    if (lane_index() % 4 == 0) *next_sums_ = sums_;
    next_sums_ += kTilePairs;
    sums_ = {0, 0};
    round_ = 0;
  }
  static_assert(kEarlySlots <= kGroupTiles);

  SoloWorker& worker_;
  const LinearOp& op_;
  const int blocks_;
  const int rounds_;
  int slots_left_ = 0;  // of the group
  int round_ = 0;
  float2 sums_ = {0, 0};
  float2* next_sums_ = nullptr;
};

template <class T>
__device__ __forceinline__ void run_linear(SoloWorker& worker, const LinearOp& op) {
  SoloLinear<T>(worker, op).run();
}

}  // namespace warpfuse::cuda
