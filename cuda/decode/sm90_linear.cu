// Wide decode's Linear: TMA and wgmma, with the sums of schedule.h in their order.
//
// In the persistent kernel each worker warp has a chain of K: every eighth block. Here a warp has a
// tile to itself and runs through the chains one after another. wgmma rounds as mma.sync does.
#include <algorithm>

#include "cuda/common/epilogue.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/sm90_pipeline.cuh"
#include "cuda/common/tensor_map.h"
#include "cuda/decode/block_product.cuh"
#include "cuda/decode/decode.h"
#include "cuda/decode/wide.h"

namespace warpfuse::cuda {
namespace {

static_assert(kWideTiles == kConsumerThreads / 32);

struct LinearArguments {
  CUtensorMap codes, scales, inputs;  // each is [K iteration][tile or row][place in the iteration]
  LinearOp op;                        // stores, or gates
  int row_count;
  int cta_chains;  // as for_each_item() says
  float4* stream_k_sums;
};

// A CTA's tiles by some rows, which may reach past the end, over some chains of one split.
struct WorkItem {
  int first_tile, first_row, first_chain, end_chain;
};

// A buffer of the pipeline has the codes of a few blocks of one chain, then their scales, and from
// kInputsOffset on their inputs.
template <int kRows>
struct Shape {
  static constexpr int kMostBlocks = kRows <= 32 ? 4 : kWideCtaRows / kRows;
  static constexpr int kInputBytes = kRows * kBlockRowBytes;  // of a block
  static constexpr int kInputsOffset =
      kPlainBufferBytes + kMostBlocks * kWideTiles * 2 * kScaleSetBytes;
  static constexpr int kBufferBytes = kInputsOffset + kMostBlocks * kInputBytes;
  using Buffers = Pipeline<(224 << 10) / kBufferBytes, kBufferBytes>;

  // A thread holds a total, a chain's sums and the products in flight. The wider forms need the
  // producers' registers for that.
  static constexpr int kProductsInFlight = kRows == kWideCtaRows ? 1 : 2;
  static constexpr bool kPassesRegisters = kRows >= 64;
  static constexpr int kThreads = kPassesRegisters ? kPipelineThreads : kConsumerThreads + 2 * 32;

  WARPFUSE_HOST_DEVICE static constexpr int blocks_per_buffer(int bits) {
    return iterations_per_buffer(bits) < kMostBlocks ? iterations_per_buffer(bits) : kMostBlocks;
  }
};

// Whether a CTA has the registers to multiply a chain before it takes over another's total. Its run
// may then be one chain shorter than a split, and still it does not wait.
WARPFUSE_HOST_DEVICE constexpr bool takes_over_late(int rows) { return rows < kWideCtaRows; }

// A CTA takes fewer rows with a stored type, whose blocks need one more set of sums.
constexpr int kStoredTypeRows = kWideCtaRows / 2;

WARPFUSE_HOST_DEVICE int count_chains(const PackedMatrix& matrix, int row_tiles) {
  return row_tiles * ceil_div(matrix.tiles, kWideTiles) * kWorkerWarps;
}

WARPFUSE_HOST_DEVICE int split_chains(const PackedMatrix& matrix) {
  return kWorkerWarps / k_splits(matrix);
}

template <class T, int kRows>
class WideLinear {
  using Tile = Shape<kRows>;
  using Sums = float[kRows / 2];

 public:
  __device__ __forceinline__ WideLinear(const LinearArguments& arguments,
                                        const typename Tile::Buffers& buffers)
      : arguments_(arguments), next_(buffers) {}

  // Weights depend on no kernel, so they fill the pipeline while the one before still runs.
  __device__ __forceinline__ void produce() {
    if (threadIdx.x == kConsumerThreads) load_weights();
    if (threadIdx.x == kConsumerThreads + 32) load_inputs();
  }

  __device__ __forceinline__ void consume() {
    if (warpgroup_ == 1 && takes_turns(matrix().layout.type))
      ptx::arrive_at_barrier(1, kConsumerThreads);
    wait_for_prior_grid();
    for_each_item([&](WorkItem item) WARPFUSE_INLINE {
      Sums total = {};
      if (!takes_over_late(kRows) && !starts_split(item.first_chain)) take_over(total);

      with_block_type<T, kRows <= kStoredTypeRows ? kAllStored : 0U>(
          matrix().layout, [&]<class Block>() WARPFUSE_INLINE { add_chains<Block>(item, total); });
      if (!starts_split(item.end_chain)) return pass_on(total);
      if (arguments_.op.epilogue == Epilogue::kStore)
        return finish<Epilogue::kStore, Activation{}>(item, total);
      if (arguments_.op.epilogue == Epilogue::kStoreOperand)
        return finish<Epilogue::kStoreOperand, Activation{}>(item, total);
      with_activation(arguments_.op.activation, [&]<Activation kKind>() WARPFUSE_INLINE {
        finish<Epilogue::kActivateGated, kKind>(item, total);
      });
    });
  }

 private:
  __device__ __forceinline__ const PackedMatrix& matrix() const { return arguments_.op.matrix; }

  // With one product in flight, the warpgroups take turns on the tensor cores, so that one of them
  // dequantises while the other multiplies.
  __device__ static constexpr bool takes_turns(QuantType type) {
    return Tile::kProductsInFlight == 1 && type != QuantType::kNone;
  }

  __device__ __forceinline__ bool starts_split(int chain) const {
    return (chain & (split_chains(matrix()) - 1)) == 0;
  }

  // Stream-K: the chains of all tiles form one list, of which each CTA takes an equal run. Where a
  // run ends within a split, the next CTA carries on from this one's total. Each takes its items
  // from the last to the first, so that total is there long before it is needed.
  template <class Visitor>
  __device__ __forceinline__ void for_each_item(Visitor visit) const {
    const unsigned across = ceil_div(matrix().tiles, kWideTiles);
    const int begin = blockIdx.x * arguments_.cta_chains;
    int end = min(begin + arguments_.cta_chains,
                  count_chains(matrix(), ceil_div(arguments_.row_count, kRows)));
#pragma unroll 1
    while (end > begin) {
      const unsigned start = max(begin, (end - 1) & -split_chains(matrix()));
      const int chain = start % kWorkerWarps;
      visit(WorkItem{.first_tile = static_cast<int>(start / kWorkerWarps % across * kWideTiles),
                     .first_row = static_cast<int>(start / kWorkerWarps / across * kRows),
                     .first_chain = chain,
                     .end_chain = chain + end - static_cast<int>(start)});
      end = start;
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_chain(WorkItem item, Visitor visit) const {
#pragma unroll 1
    for (int chain = item.first_chain; chain < item.end_chain; ++chain) visit(chain);
  }

  // A thread's mailbox for four of the sums that a CTA takes over.
  __device__ __forceinline__ float4* carried(int cta, int first) const {
    return arguments_.stream_k_sums + (cta * kRows / 8 + first / 4) * kConsumerThreads +
           threadIdx.x;
  }

  __device__ __forceinline__ void pass_on(const Sums& total) const {
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 4) {
      ptx::Words<4> words;
      memcpy(&words, total + i, sizeof words);
      ptx::store_relaxed(carried(blockIdx.x + 1, i), words);
    }
  }

  // It needs no deadline, since CTAs start in their order and the sender has waited for nothing.
  __device__ __forceinline__ void take_over(Sums& total) const {
    uint32_t highest;
    do {
      highest = 0;
#pragma unroll
      for (int i = 0; i < kRows / 2; i += 4) {
        ptx::Words<4> words{};
        ptx::load_relaxed(words, carried(blockIdx.x, i), true);
        memcpy(total + i, &words, sizeof words);
#pragma unroll
        for (const uint32_t word : words.word) highest = max(highest, word);
      }
    } while (__any_sync(kAllLanes, highest == kEmptyMailbox));
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 4) {
      ptx::store_relaxed(carried(blockIdx.x, i), ptx::Words<4>{{kEmptyMailbox, kEmptyMailbox,
                                                                kEmptyMailbox, kEmptyMailbox}});
    }
  }

  // A producer's way through the pipeline. `load(item, chain, iteration)` copies `bytes` per block.
  template <class Load>
  __device__ __forceinline__ void fill_buffers(int bytes, Load load) {
    const int blocks = Tile::blocks_per_buffer(matrix().layout.bits());
    for_each_item([&](WorkItem item) {
      for_each_chain(item, [&](int chain) {
#pragma unroll 1
        for (int iteration = 0; iteration < chain_blocks(matrix(), chain); iteration += blocks) {
          next_.claim(blocks * bytes);
          load(item, chain, iteration);
          next_.advance();
        }
      });
    });
  }

  __device__ __forceinline__ void load_weights() {
    const TileLayout layout = matrix().layout;
    const int code_bytes = Tile::blocks_per_buffer(layout.bits()) * kWideTiles * layout.block_bytes;
    const uint64_t policy = ptx::evict_first_policy();
    // In 4 bits memory is not the limit, and a long head start only delays the kernel before
    int head_start = layout.bits() == 4 ? 3 : -1;
    fill_buffers(kWideTiles * (layout.block_bytes + layout.scale_bytes),
                 [&](WorkItem item, int chain, int iteration) {
                   if (head_start-- == 0) wait_for_prior_grid();
                   const auto load = [&](const CUtensorMap& map, int from, int to) {
                     ptx::tma_load(next_.data() + to, map, {from / 8, item.first_tile, iteration},
                                   next_.full(), policy);
                   };
                   load(arguments_.codes, layout.block_offset(chain), 0);
                   if (layout.scale_bytes > 0)
                     load(arguments_.scales, layout.scales_offset(chain), code_bytes);
                 });
  }

  __device__ __forceinline__ void load_inputs() {
    ptx::prefetch_tensor_map(arguments_.inputs);
    wait_for_prior_grid();
    fill_buffers(Tile::kInputBytes, [&](WorkItem item, int chain, int iteration) {
      ptx::tma_load(next_.data() + Tile::kInputsOffset, arguments_.inputs,
                    int3{chain * kBlockColumns, item.first_row, iteration}, next_.full());
    });
  }

  template <class Block>
  __device__ __forceinline__ void add_chains(WorkItem item, Sums& total) {
    constexpr int kBlocks = Tile::blocks_per_buffer(packed_bits(Block::kType));
    const int end_filled = min(item.end_chain, matrix().blocks);  // later chains have no block
    WeightFragments stored = {};
    if (item.first_chain < end_filled) load_blocks<Block>(stored, next_.acquire());
    for_each_chain(item, [&](int chain) WARPFUSE_INLINE {
      Sums sums = {};
      Sums products[Tile::kProductsInFlight];
#pragma unroll
      for (Sums& product : products) ptx::clear(product);
#pragma unroll 1
      for (int left = chain_blocks(matrix(), chain); left > 0; left -= kBlocks)
        add_buffer<Block>(stored, left, left > kBlocks || chain + 1 < end_filled, products, sums);
      if (takes_over_late(kRows) && chain == item.first_chain && !starts_split(chain))
        take_over(total);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) total[i] += sums[i] * Block::kSumsFactor;
    });
  }

  // Each quantisation group of a block gives a product. A chain's last buffer may reach past its
  // end, and the products of those blocks are dropped.
  template <class Block>
  __device__ __forceinline__ void add_buffer(WeightFragments& stored, int blocks_left,
                                             bool has_next,
                                             Sums (&products)[Tile::kProductsInFlight],
                                             Sums& sums) {
    constexpr int kBlocks = Tile::blocks_per_buffer(packed_bits(Block::kType));
    constexpr bool kAddsUpBlocks = traits_of(Block::kType).subgroup > 0;
    constexpr int kInFlight =
        kAddsUpBlocks && kRows == kStoredTypeRows ? 1 : Tile::kProductsInFlight;
    constexpr int kLag = kInFlight - 1;
    constexpr int kProducts = kBlocks * Block::kGroups;
    const auto buffer = next_;
    next_.advance();
    const auto inputs = ptx::MatrixDescriptor::at(buffer.data() + Tile::kInputsOffset);

    float2 scales[kProducts] = {};
    Sums block_sums = {};
    const auto add_product = [&](int index) WARPFUSE_INLINE {
      Sums& product = products[index % kInFlight];
      ptx::fence_operands(product);
      const auto add_scaled = [&](Sums& to) WARPFUSE_INLINE {
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i)
          to[i] = fmaf(product[i], i % 4 < 2 ? scales[index].x : scales[index].y, to[i]);
      };
      const bool exists = index < Block::kGroups || index / Block::kGroups < blocks_left;
      if constexpr (kAddsUpBlocks) {
        add_scaled(block_sums);
        if ((index + 1) % Block::kGroups != 0) return;
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) {
          if (exists) sums[i] += block_sums[i];
          block_sums[i] = 0;
        }
      } else if (exists) {
        add_scaled(sums);
      }
    };

#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      // Dequantise, while the tensor cores work on the block before or for the other warpgroup
      const Block weights(stored, block);
#pragma unroll
      for (int group = 0; group < Block::kGroups; ++group) {
        const int index = block * Block::kGroups + group;
        scales[index] = weights.scales(group);
        if constexpr (takes_turns(Block::kType))
          ptx::sync_barrier(1 + warpgroup_, kConsumerThreads);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < Block::kGroupSteps; ++i) {
          const MmaStep step = weights.step(group, i);
          ptx::wgmma<T>(products[index % kInFlight], step.weights,
                        inputs + (block * Tile::kInputBytes + step.inputs * kStepBytes), i > 0);
        }
        ptx::wgmma_commit();
        if constexpr (takes_turns(Block::kType))
          ptx::arrive_at_barrier(2 - warpgroup_, kConsumerThreads);
        if (index == kProducts - 1) break;
        ptx::wgmma_wait<kLag>();
        if (index >= kLag) add_product(index - kLag);
      }
    }

    // Fetch the next buffer's weights while the last products finish. Those in 16 bits must wait,
    // since the tensor cores still read their registers
    constexpr bool kFetchesEarly = Block::kType != QuantType::kNone;
    if (kFetchesEarly && has_next) load_blocks<Block>(stored, next_.acquire());
    ptx::wgmma_wait<0>();
    buffer.release();
    if (!kFetchesEarly && has_next) load_blocks<Block>(stored, next_.acquire());
#pragma unroll
    for (int index = max(kProducts - 1 - kLag, 0); index < kProducts; ++index) add_product(index);
  }

  template <class Block>
  __device__ __forceinline__ void load_blocks(WeightFragments& stored, uint32_t buffer) const {
    constexpr int kCodeBytes = kBlockElements * packed_bits(Block::kType) / 8;
    const int scale_bytes = Block::scale_bytes(matrix().layout);
    constexpr int kBlocks = Tile::blocks_per_buffer(packed_bits(Block::kType));
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int scales_start = kWideTiles * ((kBlocks - block) * kCodeBytes + block * scale_bytes);
      Block::load(stored, buffer + block * kWideTiles * kCodeBytes, block,
                  {.codes = warp_index() * kCodeBytes + lane_index() * 16,
                   .scales = scales_start + warp_index() * scale_bytes + lane_index() / 4 * 8,
                   .last_set = scale_bytes - kScaleSetBytes});
    }
  }

  // Each split has rows of its own in the output.
  template <Epilogue kEpilogue, Activation kActivation>
  __device__ __forceinline__ void finish(WorkItem item, const Sums& total) const {
    const int tile = item.first_tile + warp_index();
    if (tile >= matrix().tiles) return;
    const int split = item.first_chain * k_splits(matrix()) / kWorkerWarps;
    const PairEpilogue<T> epilogue(arguments_.op, tile * kTilePairs + lane_index() / 4, kEpilogue,
                                   kActivation);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int row = item.first_row + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      const int first = i / 2 * 4 + i % 2;
      PredicatedStore handoff{{}, row < arguments_.row_count};
      const PairTarget target = epilogue.prepare(split * arguments_.row_count + row, {}, handoff);
      epilogue.finish(target, {total[first], total[first + 2]}, handoff);
    }
  }

  const LinearArguments& arguments_;
  const int warpgroup_ = ptx::warpgroup_index();
  typename Tile::Buffers::Cursor next_;
};

template <class T, int kRows>
__global__ void __launch_bounds__(Shape<kRows>::kThreads, 1)
    sm90_linear(const __grid_constant__ LinearArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte memory[];
  auto& buffers = *reinterpret_cast<typename Shape<kRows>::Buffers*>(memory);
  if (threadIdx.x == 0) buffers.set_up(/*producers=*/2);
  __syncthreads();
  launch_next_grid();

  WideLinear<T, kRows> linear(arguments, buffers);
  run_roles<Shape<kRows>::kPassesRegisters>([&] { linear.produce(); },
                                            [&]() WARPFUSE_INLINE { linear.consume(); });
#endif
}

struct Variant {
  void (*kernel)(LinearArguments);
  int rows;
  int threads;
  size_t shared_bytes;
  int (*blocks_per_buffer)(int bits);
};

template <int kRows>
Variant variant(DType dtype) {
  using Tile = Shape<kRows>;
  Variant result{nullptr, kRows, Tile::kThreads, sizeof(typename Tile::Buffers),
                 Tile::blocks_per_buffer};
  with_16_bit_type(dtype, [&]<class T>() { result.kernel = sm90_linear<T, kRows>; });
  return result;
}

std::array<Variant, 4> variants(DType dtype) {
  return {variant<16>(dtype), variant<32>(dtype), variant<64>(dtype), variant<kWideCtaRows>(dtype)};
}

CUtensorMap map_weights(const PackedMatrix& matrix, uint32_t box_bytes, uint32_t blocks) {
  const uint64_t iteration_bytes = matrix.layout.bytes(kWorkerWarps);
  return map_plain({matrix.data,
                    {iteration_bytes / 8, static_cast<uint64_t>(matrix.tiles),
                     static_cast<uint64_t>(k_iterations(matrix))},
                    {matrix.tile_bytes(), iteration_bytes},
                    {box_bytes / 8, kWideTiles, blocks}});
}

CUtensorMap map_inputs(const LinearOp& op, uint64_t rows, uint32_t box_rows, uint32_t blocks) {
  return map_swizzled(
      {op.operand<void>(),
       {kWorkerWarps * kBlockColumns, rows, static_cast<uint64_t>(k_iterations(op.matrix))},
       {static_cast<uint64_t>(op.matrix.blocks) * kBlockRowBytes, kIterationInputBytes},
       {kBlockColumns, box_rows, blocks}});
}

}  // namespace

void prepare_wide_linear(const PassContext& context) {
  for (const Variant& each : variants(context.dtype))
    allow_shared_memory(reinterpret_cast<const void*>(each.kernel), each.shared_bytes);
}

void launch_wide_linear(const PassContext& context, const LinearOp& op, const Pass& pass) {
  const PackedMatrix& matrix = op.matrix;
  const int most_rows = is_stored_type(matrix.layout.type) ? kStoredTypeRows : kWideCtaRows;
  const auto all = variants(context.dtype);
  const Variant& best = *std::ranges::find_if(
      all, [&](const Variant& each) { return each.rows >= std::min(pass.row_count, most_rows); });

  const int chains = count_chains(matrix, ceil_div(pass.row_count, best.rows));
  const int cta_chains =
      std::max(ceil_div(chains, std::min(context.multiprocessors, kMostWideCtas)),
               split_chains(matrix) - (takes_over_late(best.rows) ? 1 : 0));
  const int blocks = best.blocks_per_buffer(matrix.layout.bits());
  LinearArguments arguments{.codes = map_weights(matrix, matrix.layout.block_bytes, blocks),
                            .inputs = map_inputs(op, pass.row_count, best.rows, blocks),
                            .op = op,
                            .row_count = pass.row_count,
                            .cta_chains = cta_chains,
                            .stream_k_sums = context.stream_k_sums};
  if (matrix.layout.scale_bytes > 0)
    arguments.scales = map_weights(matrix, matrix.layout.scale_bytes, blocks);

  launch_dependent(context, best.kernel,
                   {ceil_div(chains, cta_chains), best.threads, best.shared_bytes}, arguments);
}

}  // namespace warpfuse::cuda
