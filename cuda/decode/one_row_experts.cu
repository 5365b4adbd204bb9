// Decode for one row of a model with experts: one_row.cu's kernel, with their two ops.
//
// Every CTA picks the experts itself, so routing costs no handoff beyond the router's. Its epilogue
// warp does that, and tells only the loader. The workers multiply whatever the ring brings.
#include "cuda/decode/expert_piece.cuh"
#include "cuda/decode/one_row_linear.cuh"
#include "cuda/experts/epilogue.cuh"
#include "cuda/experts/top_k.cuh"

namespace warpfuse::cuda {

// Calls `visit(tile, first_chain)` for each round of the CTA: a chain of that tile for each worker.
template <class Visitor>
__device__ __forceinline__ void for_each_round(const ExpertsOp& op, CtaRank cta, Visitor visit) {
#pragma unroll 1
  for (int tile = cta.rank; tile < output_tiles(op); tile += cta.ctas) {
#pragma unroll 1
    for (int round = 0; round < tile_rounds(op); ++round) visit(tile, round * kWorkerWarps);
  }
}

// Of a round's longest chain.
__device__ __forceinline__ int round_blocks(const ExpertsOp& op) {
  return min(op.chain_blocks, op.matrix.blocks);
}

// The workers' part. They pass their sums on after kGroupTiles rounds, and after the last.
template <class T, unsigned kFeatures>
  requires((kFeatures & kExperts) != 0)
__device__ __forceinline__ void run_op(OneRowWorker& worker, const ExpertsOp& op) {
  if (worker.cta.rank >= output_tiles(op)) return;
  OneRowInput<T>::receive(worker, op);
  const TileLayout layout = op.matrix.layout;
  int rounds = 0;
  const auto pass_sums_on = [&] { sync_with_helper(worker.phase), worker.phase ^= 1, rounds = 0; };
  with_block_type<T, kMicroscaled | stored_types(kFeatures)>(
      layout, [&]<class Block>() WARPFUSE_INLINE {
        for_each_round(op, worker.cta, [&](int tile, int first_chain) WARPFUSE_INLINE {
          const ExpertChain chain = ExpertChain::of(op, tile, first_chain + warp_index());
          const int first_input =
              chain.first_block + (op.gated ? 0 : chain.rank * op.matrix.blocks);
          Accumulator sums = {{0, 0, 0, 0}};
#pragma unroll 1
          for (int done = 0; done < round_blocks(op); done += piece_blocks(Block::kType)) {
            const uint32_t buffer = worker.ring.acquire();
            constexpr int kAtOnce = kBranchesPerProduct<Block> ? 1 : piece_blocks(Block::kType);
#pragma unroll 1
            for (int first = 0; first < piece_blocks(Block::kType); first += kAtOnce) {
              if (done + first >= chain.blocks) break;
              PieceBlocks<Block, kAtOnce>(layout, buffer, first)
                  .add_to(sums, chain.blocks - done, [&](int block) {
                    return OneRowInput<T>::fragments(0, first_input + done + block);
                  });
            }
            worker.ring.release();
          }
          sums *= Block::kSumsFactor;
          float2* own_sums = decode_shared().work.one_row_sums[worker.phase][warp_index()];
          if (lane_index() % 4 == 0)
            own_sums[rounds * kTilePairs + lane_index() / 4] = sums.pair(0);
          if (++rounds == kGroupTiles) pass_sums_on();
        });
      });
  if (rounds > 0) pass_sums_on();
}

namespace {

// The experts pass from the epilogue warp to the loader as through a ring of one buffer.
__device__ __forceinline__ void set_up_routing() {
  if (threadIdx.x != 0) return;
  ptx::mbarrier_init(ptx::shared_address(&decode_shared().routed), 32);
  ptx::mbarrier_init(ptx::shared_address(&decode_shared().route_read), 32);
}

__device__ __forceinline__ void wait_for_barrier(const uint64_t& barrier, uint32_t phase) {
  spin_until_all([&] { return ptx::mbarrier_try_wait(ptx::shared_address(&barrier), phase); });
}

// The loader's part. It waits for the experts only once it has sent all that comes before them.
class ExpertLoader {
 public:
  __device__ __forceinline__ void load(RingProducer& ring, const ExpertsOp& op, CtaRank cta) {
    if (op.gated) {
      DecodeShared& shared = decode_shared();
      wait_for_barrier(shared.routed, phase_);
      expert_ = shared.chosen_experts[lane_index() % kMaxChosenExperts];
      ptx::mbarrier_arrive(ptx::shared_address(&shared.route_read));
      phase_ ^= 1;
    }
    const TileLayout layout = op.matrix.layout;
    for_each_round(op, cta, [&](int tile, int first_chain) WARPFUSE_INLINE {
      const ExpertChain chain =
          ExpertChain::of(op, tile, first_chain + lane_index() % kWorkerWarps);
      const std::byte* weights = op.tile(__shfl_sync(kAllLanes, expert_, chain.rank), chain.tile);
#pragma unroll 1
      for (int done = 0; done < round_blocks(op); done += iterations_per_buffer(layout)) {
        const ptx::LaneCopy copy[] = {
            copy_of_piece(layout, weights, chain.first_block + done, chain.blocks - done)};
        ring.push(copy);
      }
    });
  }

 private:
  int expert_ = 0;  // lane r has that of rank r
  uint32_t phase_ = 0;
};

// The epilogue warp's part.
template <class T>
class ExpertEpilogueWarp {
 public:
  __device__ __forceinline__ void run(const Op& op, CtaRank cta) {
    if (op.kind == OpKind::kLinear) finish_linear<T>(op.linear, cta, sums_phase_);
    if (op.kind == OpKind::kRoute) route(op.route);
    if (op.kind == OpKind::kExperts) finish(op.experts, cta);
  }

 private:
  __device__ __forceinline__ void route(const RouteOp& op) {
    DecodeShared& shared = decode_shared();
    wait_for_barrier(shared.route_read, route_phase_ ^= 1);
    choice_ = route_row(op, 0, handoff_, [&](int expert) {
      if (lane_index() < kMaxChosenExperts) shared.chosen_experts[lane_index()] = expert;
      ptx::mbarrier_arrive(ptx::shared_address(&shared.routed));
    });
  }

  // For each group of rounds, a pair to a lane. Spare lanes repeat the last tile, so the warp sends
  // as a whole.
  __device__ __forceinline__ void finish(const ExpertsOp& op, CtaRank cta) {
    const int rounds = tile_rounds(op), group_tiles = kGroupTiles >> (rounds - 1);
    for (int first = cta.rank; first < output_tiles(op); first += group_tiles * cta.ctas) {
      int place = 0;  // of the lane's tile in the group
#pragma unroll
      for (int i = 1; i < kGroupTiles; ++i)
        place += i <= lane_index() / kTilePairs && i < group_tiles &&
                 first + i * cta.ctas < output_tiles(op);
      const int pair = lane_index() % kTilePairs;
      const auto chain = [&](int round, int warp) {
        return decode_shared()
            .work.one_row_sums[sums_phase_][warp][(place * rounds + round) * kTilePairs + pair];
      };
      const int own_pair = (first + place * cta.ctas) * kTilePairs + pair;
      op.gated ? finish_gated(op, own_pair, chain) : finish_sum(op, own_pair, chain);
      sums_phase_ ^= 1;
    }
  }

  template <class Chain>
  __device__ __forceinline__ void finish_gated(const ExpertsOp& op, int pair, Chain chain) const {
    const int rank = op.tiles.divide(pair / kTilePairs);
    const float2 bias =
        bias_of(op, __shfl_sync(kAllLanes, choice_.expert, rank), pair - rank * op.pairs());
    with_hidden_unit<T>(op, bias, [&](auto unit) WARPFUSE_INLINE {
      sync_with_helper(sums_phase_);
      const float2 sums = add_in_order<kWorkerWarps>([&](int warp) { return chain(0, warp); });
      handoff_.send(static_cast<T*>(op.output) + pair, unit(sums));
    });
  }

  template <class Chain>
  __device__ __forceinline__ void finish_sum(const ExpertsOp& op, int pair, Chain chain) const {
    SumOfExperts sum(op, choice_, pair, pair, handoff_);
    sync_with_helper(sums_phase_);
#pragma unroll 1
    for (int round = 0; round < tile_rounds(op); ++round) {
      float2 parts[kWorkerWarps], result = {0, 0};
#pragma unroll
      for (int warp = 0; warp < kWorkerWarps; ++warp) parts[warp] = chain(round, warp);
#pragma unroll
      for (int warp = 0; warp < kWorkerWarps; ++warp) {
        const int index = round * kWorkerWarps + warp, rank = index >> op.chain_shift;
        result = {result.x + parts[warp].x, result.y + parts[warp].y};
        if ((index + 1) >> op.chain_shift > rank && rank < op.chosen.value)
          sum.add(rank, result), result = {0, 0};
      }
    }
    sum.finish(handoff_);
  }

  const Mailbox handoff_{};
  Choice choice_ = {};  // the lane's, in the current layer
  int sums_phase_ = kFirstSumsPhase;
  uint32_t route_phase_ = 0;
};

template <class T, unsigned kFeatures>
__global__ void __launch_bounds__(one_row_registers(kFeatures).threads(), 1)
    decode_one_row_with_experts(const __grid_constant__ DecodeArguments arguments) {
  if constexpr (!kCompiledForSm75) {
    const Mailboxes& mailboxes = arguments.mailboxes;
    const auto work = [&]() WARPFUSE_INLINE { run_one_row_ops<T, kFeatures>(arguments); };
    const auto load = [&]()
                          WARPFUSE_INLINE { run_loader<Form::kOneRow>(arguments, ExpertLoader{}); };
    set_up_routing();
    run_warps<one_row_registers(kFeatures)>(arguments, work, load, [&]() WARPFUSE_INLINE {
      ExpertEpilogueWarp<T> warp;
      for_each_op(mailboxes.sets[claim_mailboxes(mailboxes)].ops, arguments.op_count,
                  [&](const Op& op, CtaRank cta) WARPFUSE_INLINE { warp.run(op, cta); });
    });
  }
}

}  // namespace

KernelForm one_row_experts_kernel(DType dtype, unsigned needed) {
  KernelForm form{};
  with_16_bit_type(dtype, [&]<class T>() {
    with_feature_set<kExpertFeatureSets>(needed, [&]<unsigned kFeatures>() {
      form = {reinterpret_cast<const void*>(decode_one_row_with_experts<T, kFeatures>),
              one_row_registers(kFeatures).threads()};
    });
  });
  return form;
}

}  // namespace warpfuse::cuda
