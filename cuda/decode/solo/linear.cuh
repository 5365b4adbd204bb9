// A Linear for one row. Every CTA makes the whole input for itself in shared memory, each warp the
// blocks that it multiplies. All that can be done before the input arrives is done before.
#pragma once

#include "cuda/decode/product.cuh"
#include "cuda/decode/solo/mailbox.cuh"
#include "cuda/stages/epilogue.cuh"
#include "cuda/stages/norm.cuh"

#ifndef EARLY
#define EARLY 4
#endif
namespace warpfuse::cuda {

template <class T>
class SoloLinear {
 public:
  __device__ __forceinline__ SoloLinear(SoloWorker& worker, const LinearOp& op)
      : worker_(worker),
        op_(op),
        shared_(worker.shared.solo),
        blocks_(op.matrix.blocks),
        rounds_(rounds_of(op.matrix)) {}

  __device__ __forceinline__ void run() {
    const Turn turn = worker_.turn;
    for (int first = turn.rank; first < op_.matrix.tiles; first += kGroupTiles * turn.ctas) {
      const int tiles = min(ceil_div<unsigned>(op_.matrix.tiles - first, turn.ctas), kGroupTiles);
      // Spare lanes repeat the last tile, so that a warp finishes as a whole.
      const int tile = min(threadIdx.x / kTilePairs, tiles - 1);
      const int pair = threadIdx.x % kTilePairs;
      const bool finishes = warp_index() * 32 < tiles * kTilePairs;
      const PairEpilogue<T> epilogue(op_, worker_.space, (first + tile * turn.ctas) * kTilePairs + pair);
      PairTarget target;
      if (finishes) target = epilogue.prepare(0, worker_.shared.rows[0], worker_.handoff);

      slots_left_ = tiles * rounds_;
      next_sums_ = &shared_.sums[warp_index()][lane_index() / 4];
      if (first == turn.rank) {
        start();
      } else {
        WorkerBarrier::sync();
      }
      while (slots_left_ > 0) {
        const BandOperand input = load_input(round_);
        add(multiply<T>(take_weights(round_), input));
      }
      STAMP(worker_, 3);
      WorkerBarrier::sync();
      if (!finishes) continue;
      const auto part = [&](int warp) { return shared_.sums[warp][tile * kTilePairs + pair]; };
      epilogue.finish(target, add_warps<kWorkerWarps>(part), worker_.handoff);
    }
  }

 private:
  static constexpr unsigned kGroupTiles = kWorkerThreads / kTilePairs;  // a pair for each thread
  static constexpr int kEarlySlots = EARLY;  // wait for the input in registers
  static constexpr int kRoundBytes = kWorkerWarps * kLineBytes;
  static_assert(kNormThreads == kWorkerThreads);

  __device__ __forceinline__ void start() {
    BlockWeights weights[kEarlySlots];
    int rounds[kEarlySlots];
#pragma unroll
    for (int i = 0; i < kEarlySlots; ++i) {
      rounds[i] = i == 0 || rounds[i - 1] + 1 == rounds_ ? 0 : rounds[i - 1] + 1;
      weights[i] = i < slots_left_ ? take_weights(rounds[i]) : BlockWeights{};
    }
    STAMP(worker_, 1);
    if (op_.has_norm()) {
      normalise_input();
    } else {
      copy_input();
    }
    __syncwarp();
    STAMP(worker_, 2);

    BandSums products[kEarlySlots];
#pragma unroll
    for (int i = 0; i < kEarlySlots; ++i) products[i] = multiply<T>(weights[i], load_input(rounds[i]));
#pragma unroll
    for (const BandSums& product : products) {
      if (slots_left_ > 0) add(product);
    }
  }

  __device__ __forceinline__ void normalise_input() const {
    with_norm_width(worker_.space.hidden_pitch, [&]<int kQuads>() {
      RowNorm<kQuads>(op_, worker_.space)
          .template apply<WorkerBarrier>(Row{}, reinterpret_cast<T*>(shared_.input),
                                         worker_.shared.norm_sums, worker_.handoff);
    });
  }

  __device__ __forceinline__ void copy_input() const {
    constexpr int kSweepBytes = kWorkerThreads * 16;
    const int bytes = blocks_ * kLineBytes;
    const auto copy = [&]<int kSweeps>(int start) {
      const int offset = start + lane_index() / 8 * kRoundBytes + warp_index() * kLineBytes + lane_index() % 8 * 16;
      const auto* from = static_cast<const std::byte*>(op_.input) + offset;
      uint4 pieces[kSweeps];
      worker_.handoff.receive(pieces, [&](int i) {
        return Source{from + i * kSweepBytes, offset + i * kSweepBytes < bytes};
      });
#pragma unroll
      for (int i = 0; i < kSweeps; ++i) {
        if (offset + i * kSweepBytes >= bytes) break;
        *reinterpret_cast<uint4*>(shared_.input + offset + i * kSweepBytes) = pieces[i];
      }
    };
    if (bytes <= 2 * kSweepBytes) return copy.template operator()<2>(0);
    for (int start = 0; start < bytes; start += 7 * kSweepBytes) copy.template operator()<7>(start);
  }

  // A matrix's last round may have no block for this warp. Its product is then ignored.
  __device__ __forceinline__ bool has_block(int round) const {
    return round * kWorkerWarps + warp_index() < blocks_;
  }

  __device__ __forceinline__ BlockWeights take_weights(int round) const {
    const uint32_t block = worker_.ring.acquire();
    const BlockWeights weights = has_block(round) ? BlockWeights::load(block) : BlockWeights{};
    worker_.ring.release();
    return weights;
  }

  // All 8 rows of the band are the one row.
  __device__ __forceinline__ BandOperand load_input(int round) const {
    if (!has_block(round)) return {};
    const uint32_t address = ptx::shared_address(shared_.input) + round * kRoundBytes +
                             warp_index() * kLineBytes + lane_index() / 8 * 16;
    return {ptx::load_matrices(address), ptx::load_matrices(address + kLineBytes / 2)};
  }

  // Adds the next slot's product to its tile.
  __device__ __forceinline__ void add(const BandSums& product) {
    sums_ = {sums_.x + product.pair(0).x, sums_.y + product.pair(0).y};
    --slots_left_;
    if (++round_ < rounds_) return;
    if (lane_index() % 4 == 0) *next_sums_ = sums_;
    next_sums_ += kTilePairs;
    sums_ = {0, 0};
    round_ = 0;
  }

  SoloWorker& worker_;
  const LinearOp& op_;
  DecodeShared::Solo& shared_;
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
