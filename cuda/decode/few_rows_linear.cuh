// A Linear for up to one MMA's rows. It is one row's loop, since the other seven columns of the
// MMA cost nothing. But the inputs are larger, and the workers run the epilogue, a row to a warp.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/decode/block_product.cuh"
#include "cuda/decode/mailbox.cuh"
#include "cuda/decode/shared_norm.cuh"

namespace warpfuse::cuda {

static_assert(kMailboxRows == kMmaRows && kMmaRows == kWorkerWarps);

struct FewRowsWorker : WorkerBase {
  static constexpr int kMostFresh = kMailboxRows;  // rows of one sequence

  __device__ explicit FewRowsWorker(const DecodeArguments& arguments)
      : WorkerBase(arguments.ring, decode_shared().rows, arguments.row_count),
        input_iterations(arguments.input_iterations) {}

  const int input_iterations;
  Mailbox handoff;
};

// A slice of the inputs in shared memory. Each warp copies only the blocks that it multiplies, so
// no barrier follows.
class FewRowsInput {
 public:
  // Spare rows of the B operand repeat the last.
  __device__ __forceinline__ explicit FewRowsInput(const FewRowsWorker& worker)
      : row_bytes_(input_row_bytes(worker.input_iterations)),
        fragments_(start() + min(lane_index() % kMmaRows, worker.row_count - 1) * row_bytes_ +
                   warp_index() * kBlockRowBytes + lane_index() / 8 * 16) {}

  // K iterations `first` to `end`. It waits for them.
  __device__ __forceinline__ void receive(FewRowsWorker& worker, const LinearOp& op, int first,
                                          int end) const {
    constexpr int kLoadBytes = kWorkerThreads * 16;  // with one load by each thread

    const int pitch = op.matrix.blocks * kBlockRowBytes;
    const int bytes = min(end * kIterationInputBytes, pitch) - first * kIterationInputBytes;
    const auto* from = op.operand<std::byte>() + first * kIterationInputBytes;
    const int own_offset = lane_index() / 8 * kIterationInputBytes + warp_index() * kBlockRowBytes +
                           lane_index() % 8 * 16;
    const auto copy_part = [&]<int kLoads, int kCount>(int first_row, int done) {
      const auto row = [&](int i) { return first_row + i / kLoads; };
      const auto offset = [&](int i) { return done + i % kLoads * kLoadBytes + own_offset; };
      const auto exists = [&](int i) { return row(i) < worker.row_count && offset(i) < bytes; };
      uint4 vectors[kCount * kLoads];
      worker.handoff.receive(
          vectors, [&](int i) { return Source{from + row(i) * pitch + offset(i), exists(i)}; });
#pragma unroll
      for (int i = 0; i < kCount * kLoads; ++i) {
        if (exists(i)) ptx::store_shared(start() + row(i) * row_bytes_ + offset(i), vectors[i]);
      }
    };

    // kLoads of each of kCount rows are polled at once
    const auto copy = [&]<int kLoads, int kCount>() {
#pragma unroll 1
      for (int done = 0; done < bytes; done += kLoads * kLoadBytes) {
#pragma unroll 1
        for (int row = 0; row < worker.row_count; row += kCount)
          copy_part.template operator()<kLoads, kCount>(row, done);
      }
    };

    __syncwarp();
    if (bytes <= 2 * kLoadBytes) {
      copy.template operator()<2, 4>();
    } else if (worker.row_count > 4) {
      copy.template operator()<3, 4>();
    } else {
      copy.template operator()<7, 2>();  // two whole rows of 14,336 inputs
    }
    __syncwarp();
  }

  // `iteration` counts from the slice's first.
  __device__ __forceinline__ RowFragments fragments(int iteration) const {
    const uint32_t address = fragments_ + iteration * kIterationInputBytes;
    return {ptx::ldmatrix(address), ptx::ldmatrix(address + kBlockRowBytes / 2)};
  }

 private:
  __device__ __forceinline__ static uint32_t start() {
    return ptx::shared_address(&decode_shared()) + kFewRowsInputOffset;
  }

  const int row_bytes_;
  const uint32_t fragments_;
};

template <class T, unsigned kStored>
class FewRowsLinear {
 public:
  __device__ __forceinline__ FewRowsLinear(FewRowsWorker& worker, const LinearOp& op)
      : worker_(worker),
        op_(op),
        input_(worker),
        layout_(op.matrix.layout),
        offsets_(BlockOffsets::of(layout_)),
        iterations_(k_iterations(op.matrix)),
        own_iterations_(chain_blocks(op.matrix, warp_index())),
        slice_(slice_iterations(op.matrix, worker.input_iterations)) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int first = worker_.cta.rank; first < op_.matrix.tiles;
         first += kGroupTiles * worker_.cta.ctas) {
      // Start the epilogue's loads. Spare lanes repeat the last tile, so the warp sends as a whole
      const int tiles = tiles_in_group(first, op_.matrix, worker_.cta);
      const int tile = min(lane_index() / kTilePairs, tiles - 1);
      const int pair = lane_index() % kTilePairs;
      const int row = min(warp_index(), worker_.row_count - 1);
      const PairEpilogue<T> epilogue(op_, (first + tile * worker_.cta.ctas) * kTilePairs + pair);
      const PairTarget target = epilogue.prepare(row, worker_.rows[row], worker_.handoff);

      // Multiply. Inputs that fit whole stay for the next groups
#pragma unroll 1
      for (int start = 0; start < iterations_; start += slice_) {
        const int end = min(start + slice_, iterations_);
        if (first == worker_.cta.rank || slice_ < iterations_)
          input_.receive(worker_, op_, start, end);
        with_block_type<T, kStored>(layout_,
                                    [&]<class Block>() { multiply<Block>(tiles, start, end); });
      }

      // Add up the chains
      const float2 sums = add_chains(
          k_splits(op_.matrix), [] { WorkerBarrier::sync(); },
          [&](int chain) {
            return decode_shared().few_rows_sums[chain][row][tile * kTilePairs + pair];
          });
      if (warp_index() < worker_.row_count) epilogue.finish(target, sums, worker_.handoff);
      if (first + kGroupTiles * worker_.cta.ctas < op_.matrix.tiles) WorkerBarrier::sync();
    }
  }

 private:
  // One loop covers a slice of K for each of the group's tiles. Between slices a chain's sums wait
  // in shared memory.
  template <class Block>
  __device__ __forceinline__ void multiply(int tiles, int start, int end) {
    constexpr int kUnroll = k_unroll(Block::kType);
    constexpr int kRowPitch = sizeof(DecodeShared::RowTileSums) / kWorkerWarps / kMmaRows;
    const float factor = end == iterations_ ? Block::kSumsFactor : 1;
    uint32_t kept = ptx::shared_address(
        &decode_shared().few_rows_sums[warp_index()][lane_index() % 4 * 2][lane_index() / 4]);
    WeightFragments stored = {};
    load_k_step<Block>(stored, worker_.ring, offsets_, end - start);
    Accumulator sums = {{0, 0, 0, 0}};
    int iteration = start;
#pragma unroll 1
    do {
      // Issue the MMAs. Those past the warp's last block multiply stale memory, and are dropped
      typename Block::Product products[kUnroll] = {};
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (kBranchesPerProduct<Block> && iteration + i >= own_iterations_) break;
        products[i] = Block(stored, i).times(input_.fragments(iteration - start + i));
      }
      if (iteration == start && start > 0) {
        const uint2 even = ptx::load_shared_pair(kept),
                    odd = ptx::load_shared_pair(kept + kRowPitch);
        sums = {{__uint_as_float(even.x), __uint_as_float(odd.x), __uint_as_float(even.y),
                 __uint_as_float(odd.y)}};
      }

      // Load the next step's weights while they run
      const bool ends_tile = iteration + kUnroll >= end;
      const int next = ends_tile ? start : iteration + kUnroll;
      tiles -= ends_tile;
      if (tiles > 0) load_k_step<Block>(stored, worker_.ring, offsets_, end - next);

      // Accumulate, and keep the sums of a tile whose slice is done
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (iteration + i < own_iterations_) products[i].add_to(sums);
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto [first, second] = sums.pair(row);
        ptx::store_shared_if(ends_tile, kept + row * kRowPitch, {first * factor, second * factor});
      }
      if (ends_tile) sums = {{0, 0, 0, 0}}, kept += kTilePairs * sizeof(float2);
      iteration = next;
    } while (tiles > 0);
  }

  FewRowsWorker& worker_;
  const LinearOp& op_;
  const FewRowsInput input_;
  const TileLayout layout_;
  const BlockOffsets offsets_;
  const int iterations_;
  const int own_iterations_;  // in which this warp has a block
  const int slice_;           // in iterations
};

template <class T, unsigned kFeatures>
__device__ __forceinline__ void run_op(FewRowsWorker& worker, const LinearOp& op) {
  if (op.has_norm() && !op.is_normed) normalise_rows<T>(worker, op);
  FewRowsLinear<T, stored_types(kFeatures)>(worker, op).run();
}

}  // namespace warpfuse::cuda
