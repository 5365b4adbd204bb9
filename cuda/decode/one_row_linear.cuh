// A Linear for one row. The workers turn the ring's weights into sums, and the epilogue warp adds
// those up and runs the epilogue while the workers already prepare the next op.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/decode/block_product.cuh"
#include "cuda/decode/features.h"
#include "cuda/decode/kernel.cuh"
#include "cuda/decode/mailbox.cuh"

namespace warpfuse::cuda {

// Phase 0 of sync_with_helper() claims the mailboxes.
inline constexpr int kFirstSumsPhase = 1;

struct OneRowWorker : WorkerBase {
  static constexpr int kMostFresh = 1;  // rows of one sequence

  __device__ explicit OneRowWorker(const DecodeArguments& arguments)
      : WorkerBase(arguments.ring, decode_shared().rows, 1), ctas(arguments.ctas) {}

  const Divisor& ctas;
  Mailbox handoff;
  int phase = kFirstSumsPhase;
};

// The input. Every CTA makes all of it for itself in shared memory, and each warp only the blocks
// that it multiplies, so no barrier follows.
template <class T>
class OneRowInput {
 public:
  // Waits for the op before.
  __device__ __forceinline__ static void receive(OneRowWorker& worker, const LinearOp& op) {
    if (!op.has_norm()) {
      copy(worker, op, 1);
    } else if (!op.is_normed) {
      normalise(worker, op);
    }
    __syncwarp();
  }

  // Any warp may read any block, and an op that adds up the ranks has a row for each.
  __device__ __forceinline__ static void receive(OneRowWorker& worker, const ExpertsOp& op) {
    op.gated ? normalise(worker, op) : copy(worker, op, op.chosen.value);
    WorkerBarrier::sync();
  }

  // All 8 rows of the B operand are the one row.
  __device__ __forceinline__ static RowFragments fragments(int iteration,
                                                           int block = warp_index()) {
    const uint32_t address = ptx::shared_address(input()) + iteration * kIterationInputBytes +
                             block * kBlockRowBytes + lane_index() / 8 * 16;
    return {ptx::ldmatrix(address), ptx::ldmatrix(address + kBlockRowBytes / 2)};
  }

  __device__ __forceinline__ static std::byte* input() {
    return reinterpret_cast<std::byte*>(&decode_shared()) + kOneRowInputOffset;
  }

 private:
  static_assert(kNormThreads == kWorkerThreads);

  template <class AnyOp>
  __device__ __forceinline__ static void normalise(OneRowWorker& worker, const AnyOp& op) {
    with_norm_width(op.matrix.padded_inputs(), [&]<int kQuads>() {
      RowNorm<kQuads>(op.norm, op.input, op.matrix.padded_inputs())
          .template apply<WorkerBarrier>(0, reinterpret_cast<T*>(input()),
                                         decode_shared().norm_sums[0], worker.handoff);
    });
  }

  template <class AnyOp>
  __device__ __forceinline__ static void copy(OneRowWorker& worker, const AnyOp& op, int rows) {
    constexpr int kLoadBytes = kWorkerThreads * 16;  // with one load by each thread
    constexpr int kFewLoads = 2;                     // spares small models idle instructions
    constexpr int kManyLoads = 7;                    // polls 14,336 inputs at once
    const int bytes = rows * op.matrix.blocks * kBlockRowBytes;
    const auto copy_from = [&]<int kLoads>(int start) {
      const int offset = start + lane_index() / 8 * kIterationInputBytes +
                         warp_index() * kBlockRowBytes + lane_index() % 8 * 16;
      const auto* from = static_cast<const std::byte*>(op.input) + offset;
      const auto exists = [&](int i) { return offset + i * kLoadBytes < bytes; };
      uint4 vectors[kLoads];
      worker.handoff.receive(vectors,
                             [&](int i) { return Source{from + i * kLoadBytes, exists(i)}; });
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (exists(i)) reinterpret_cast<uint4&>(input()[offset + i * kLoadBytes]) = vectors[i];
      }
    };
    if (bytes <= kFewLoads * kLoadBytes) return copy_from.template operator()<kFewLoads>(0);
#pragma unroll 1
    for (int start = 0; start < bytes; start += kManyLoads * kLoadBytes) {
      copy_from.template operator()<kManyLoads>(start);
    }
  }
};

// With two warps to a scheduler, little hides a latency but the warp's own work. So the loop is
// software-pipelined, and hardly branches.
template <class T, unsigned kStored>
class OneRowLinear {
 public:
  __device__ __forceinline__ OneRowLinear(OneRowWorker& worker, const LinearOp& op)
      : worker_(worker),
        op_(op),
        layout_(op.matrix.layout),
        offsets_(BlockOffsets::of(layout_)),
        iterations_(k_iterations(op.matrix)),
        own_iterations_(chain_blocks(op.matrix, warp_index())),
        tiles_left_(1 + worker.ctas.divide(op.matrix.tiles - 1 - worker.cta.rank)) {}

  __device__ __forceinline__ void run() {
    // The first weights reach the registers while the input is still on its way. On other targets
    // than sm_90a the norm would then spill
    if constexpr (kCompiledForSm90)
      with_block_type<T, kStored>(layout_, [&]<class Block>() { load<Block>(0); });
    OneRowInput<T>::receive(worker_, op_);

    // The sums are double-buffered by the phase, so the workers never wait for an epilogue
    with_block_type<T, kStored>(layout_, [&]<class Block>() {
      if constexpr (!kCompiledForSm90) load<Block>(0);
#pragma unroll 1
      do {
        multiply_group<Block>();
        sync_with_helper(worker_.phase);
        worker_.phase ^= 1;
      } while (tiles_left_ > 0);
    });
  }

 private:
  template <class Block>
  __device__ __forceinline__ void load(int iteration) {
    load_k_step<Block>(stored_, worker_.ring, offsets_, iterations_ - iteration);
  }

  // One loop covers both K and the group's tiles, so the pipeline never drains between them.
  template <class Block>
  __device__ __forceinline__ void multiply_group() {
    constexpr int kUnroll = k_unroll(Block::kType);
    const int later_tiles = max(tiles_left_ - kGroupTiles, 0);
    uint32_t next_sums = ptx::shared_address(
        &decode_shared().work.one_row_sums[worker_.phase][warp_index()][lane_index() / 4]);
    int iteration = 0;
    Accumulator sums = {{0, 0, 0, 0}};
#pragma unroll 1
    do {
      // Issue the MMAs. A tile's last step may lack some of this warp's blocks. It multiplies stale
      // memory all the same, which costs less than a branch where registers allow, and drops the
      // product
      typename Block::Product products[kUnroll] = {};
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (kBranchesPerProduct<Block> && iteration + i >= own_iterations_) break;
        products[i] = Block(stored_, i).times(OneRowInput<T>::fragments(iteration + i));
      }

      // Load the next step's weights while they run
      const bool ends_tile = iteration + kUnroll >= iterations_;
      tiles_left_ -= ends_tile;
      if (tiles_left_ > 0) load<Block>(ends_tile ? 0 : iteration + kUnroll);

      // Accumulate, and pass a finished tile to the epilogue warp
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (iteration + i < own_iterations_) products[i].add_to(sums);
      }
      const float2 pair = sums.pair(0);
      ptx::store_shared_if(ends_tile && lane_index() % 4 == 0, next_sums,
                           {pair.x * Block::kSumsFactor, pair.y * Block::kSumsFactor});
      iteration += kUnroll;
      if (ends_tile) sums = {{0, 0, 0, 0}}, iteration = 0, next_sums += kTilePairs * sizeof(float2);
    } while (tiles_left_ > later_tiles);
  }

  OneRowWorker& worker_;
  const LinearOp& op_;
  const TileLayout layout_;
  const BlockOffsets offsets_;
  const int iterations_;
  const int own_iterations_;  // in which this warp has a block
  int tiles_left_;            // of this CTA
  WeightFragments stored_ = {};
};

template <class T, unsigned kFeatures>
__device__ __forceinline__ void run_op(OneRowWorker& worker, const LinearOp& op) {
  if (worker.cta.rank < op.matrix.tiles) OneRowLinear<T, stored_types(kFeatures)>(worker, op).run();
}

// If it makes the next Linear's input, every CTA runs it. One of them sends the residual on.
template <class T, unsigned kFeatures>
__device__ __forceinline__ void run_op(OneRowWorker& worker, const AddNormOp& op) {
  if constexpr ((kFeatures & kPostNorm) != 0) {
    const bool sends = worker.cta.rank == 0;
    if (!sends && !op.has_next_norm()) return;
    add_and_norm<WorkerBarrier>(
        op, 0, sends, decode_shared().norm_sums, worker.handoff, [](int column, float4 values) {
          store_quad(reinterpret_cast<T*>(OneRowInput<T>::input()) + column, values);
        });
  }
}

// The epilogue warp's part: for each group of tiles, a pair to a lane.
template <class T>
__device__ __forceinline__ void finish_linear(const LinearOp& op, CtaRank cta, int& phase) {
  const DecodeShared& shared = decode_shared();
  const int splits = k_splits(op.matrix);
  Mailbox handoff;
  for (int first = cta.rank; first < op.matrix.tiles; first += kGroupTiles * cta.ctas) {
    // Start the epilogue's loads. Spare lanes repeat the last tile, so the warp sends as a whole
    const int tile = min(lane_index() / kTilePairs, tiles_in_group(first, op.matrix, cta) - 1);
    const int pair = lane_index() % kTilePairs;
    const PairEpilogue<T> epilogue(op, (first + tile * cta.ctas) * kTilePairs + pair);
    const PairTarget target = epilogue.prepare(0, shared.rows[0], handoff);

    // Wait for the workers' sums
    const auto part = [&](int warp) {
      return shared.work.one_row_sums[phase][warp][tile * kTilePairs + pair];
    };
    const auto wait = [&] { sync_with_helper(phase); };
    epilogue.finish_when_ready(target, [&] { return add_chains(splits, wait, part); }, handoff);
    phase ^= 1;
  }
}

template <class T, unsigned kFeatures>
__device__ __forceinline__ void run_one_row_ops(const DecodeArguments& arguments) {
  const Mailboxes& mailboxes = arguments.mailboxes;
  const int set = claim_mailboxes(mailboxes);
  empty_mailboxes<kWorkerThreads>(mailboxes, 1 - set);
  OneRowWorker worker(arguments);
  run_ops<T, kFeatures>(worker, mailboxes.sets[set].ops, arguments.op_count);
}

}  // namespace warpfuse::cuda
