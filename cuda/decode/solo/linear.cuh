// The workers' part of a Linear for one row: from the ring to the sums that the finisher adds up.
#pragma once

#include "cuda/decode/blocks.cuh"
#include "cuda/decode/solo/finisher.cuh"
#include "cuda/decode/solo/input.cuh"

namespace warpfuse::cuda {

// Calls `multiply(is_first, tiles, sums)` for each group of the CTA's tiles, and hands the sums
// over. They go to `sums[tile * kTilePairs]`, from one lane of each four.
template <class Multiply>
__device__ __forceinline__ void for_each_group(SoloWorker& worker, const PackedMatrix& matrix,
                                               Multiply multiply) {
  const Turn turn = worker.turn;
  for (int first = turn.rank; first < matrix.tiles; first += kGroupTiles * turn.ctas) {
    multiply(first == turn.rank, group_size<kGroupTiles>(first, matrix, turn),
             &decode_shared().work.solo_sums[worker.sums_buffer][warp_index()][lane_index() / 4]);
    meet(worker.sums_buffer);
    worker.sums_buffer ^= 1;
  }
}

// In 16 bits. All that can be done before the input arrives is.
template <class T>
class PlainLinear {
 public:
  __device__ __forceinline__ PlainLinear(SoloWorker& worker, const LinearOp& op)
      : worker_(worker), op_(op), blocks_(op.matrix.blocks), rounds_(rounds_of(op.matrix)) {}

  __device__ __forceinline__ void run() {
    for_each_group(worker_, op_.matrix, [&](bool first, int tiles, float2* sums) {
      slots_left_ = tiles * rounds_;
      next_sums_ = sums;
      if (first) start();
#pragma unroll 1
      while (slots_left_ > 0) {
        const BandOperand band = SoloInput<T>::band(round_);
        add(multiply<T>(take_weights().steps, band));
      }
    });
  }

 private:
  // Slots that wait for the input in registers: as many as fit without a spill.
#if __CUDA_ARCH__ == 900
  static constexpr int kEarlySlots = 3;
#else
  static constexpr int kEarlySlots = 2;
#endif

  __device__ __forceinline__ void start() {
    PlainBlock<T> weights[kEarlySlots];
#pragma unroll
    for (int i = 0; i < kEarlySlots; ++i) {
      weights[i] = {};
      if (i < slots_left_) weights[i] = take_weights();
    }
    SoloInput<T>::receive(worker_, op_);

    BandSums products[kEarlySlots];
    int round = 0;
#pragma unroll
    for (int i = 0; i < kEarlySlots; ++i) {
      products[i] = multiply<T>(weights[i].steps, SoloInput<T>::band(round));
      if (++round == rounds_) round = 0;
    }
#pragma unroll
    for (const BandSums& product : products) add(product);
  }

  // A matrix's last round may have no block for this warp. It multiplies stale memory all the same,
  // which costs less than a branch, and add() drops the product.
  __device__ __forceinline__ PlainBlock<T> take_weights() const {
    const auto weights = PlainBlock<T>::load(worker_.ring.acquire());
    worker_.ring.release();
    return weights;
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

// The warp's sums for one quantised tile. The blocks of a whole slot overlap each other.
template <class T, class Block>
__device__ __forceinline__ float2 multiply_tile(RingReader& ring, int blocks,
                                                BlockOffsets offsets) {
  BandSums sums = {{0, 0, 0, 0}};
#pragma unroll 1
  for (int round = 0; round * kWorkerWarps < blocks; round += Block::kPerSlot) {
    const uint32_t slot = ring.acquire();
    const auto exists = [&](int i) { return (round + i) * kWorkerWarps + warp_index() < blocks; };
    const auto add = [&](int i) {
      Block::load(slot + i * offsets.next_round, offsets)
          .add_product(sums, SoloInput<T>::band(round + i));
    };
    if (exists(Block::kPerSlot - 1)) {
#pragma unroll
      for (int i = 0; i < Block::kPerSlot; ++i) add(i);
    } else {
#pragma unroll 1
      for (int i = 0; exists(i); ++i) add(i);
    }
    ring.release();
  }
  sums *= Block::kSumsFactor;
  return sums.pair(0);
}

template <class T>
__device__ __forceinline__ void run_coded_linear(SoloWorker& worker, const LinearOp& op) {
  const PackedMatrix matrix = op.matrix;
  if (worker.turn.rank >= matrix.tiles) return;
  const BlockOffsets offsets = BlockOffsets::of(matrix.layout);
  SoloInput<T>::receive(worker, op);
  with_coded_block<T>(matrix.layout, [&]<class Block>() {
    for_each_group(worker, matrix, [&](bool /*first*/, int tiles, float2* sums) {
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile) {
        const float2 pair = multiply_tile<T, Block>(worker.ring, matrix.blocks, offsets);
        if (lane_index() % 4 == 0) sums[tile * kTilePairs] = pair;
      }
    });
  });
}

template <class T>
__device__ __forceinline__ void run_linear(SoloWorker& worker, const LinearOp& op) {
  if (op.matrix.layout.codes == Codes::kNone) return PlainLinear<T>(worker, op).run();
  run_coded_linear<T>(worker, op);
}

}  // namespace warpfuse::cuda
