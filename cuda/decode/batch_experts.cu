// The experts' products for several generated rows, with the sums of schedule.h in their order. The
// CTAs share out the work items, so each chosen expert is read once. A worker has a tile to itself,
// and runs through its chains one after another.
#include "cuda/common/launch.cuh"
#include "cuda/decode/expert_piece.cuh"
#include "cuda/decode/ring.cuh"
#include "cuda/experts/epilogue.cuh"
#include "cuda/experts/experts.h"
#include "cuda/experts/work_items.cuh"

namespace warpfuse::cuda {
namespace {

static_assert(kItemTiles == kWorkerWarps);

constexpr int kBatchExpertThreads = kWorkerThreads + 32;  // and the loader

// An item has up to kRowTiles tiles of rows. Most experts have few rows, and then two CTAs fit on a
// multiprocessor, where each hides the other's latencies.
constexpr int kMostRowTiles = 32 / kMmaRows;  // a row for each lane
constexpr int ctas_that_fit(int row_tiles) { return row_tiles == 1 ? 2 : 1; }

// A buffer of the ring has the workers' pieces, and then those columns of each row, padded across
// banks.
constexpr int kPieceRowBytes = kMostPieceBlocks * kBlockRowBytes + 16;

// Calls `visit(item, choice)` for the CTA's items. Lane r has the choice of row r, or of the last
// row.
template <class Items, class Visitor>
__device__ __forceinline__ void for_each_expert_item(const Items& items, Visitor visit) {
  const int count = items.count();
#pragma unroll 1
  for (int index = blockIdx.x; index < count; index += gridDim.x) {
    const ExpertItem item = items[index];
    visit(item, __ldcg(item.choices + min(lane_index(), item.rows - 1)));
  }
}

template <class Items>
__device__ __forceinline__ void prefetch_first_item(const ExpertsOp& op, const Items& items) {
  if (blockIdx.x >= items.count()) return;
  const ExpertItem item = items[blockIdx.x];
  const int tile = item.first_tile + lane_index();
  if (lane_index() < kItemTiles && tile < op.matrix.tiles)
    ptx::bulk_prefetch_to_l2(op.tile(item.expert, tile), op.matrix.tile_bytes());
}

template <class T, class Items>
__device__ __forceinline__ void load_expert_items(const ExpertProduct& product, const Items& items,
                                                  const RingShape& shape) {
  const PackedMatrix& matrix = product.op.matrix;
  const int most = iterations_per_buffer(matrix.layout);
  const int own_row = buffer_bytes_for(matrix.layout) + lane_index() * kPieceRowBytes;
  RingProducer ring(shape, shape.buffers, shape.buffers);
  if (!product.op.gated) prefetch_first_item(product.op, items);
  wait_for_prior_grid();
  for_each_expert_item(items, [&](const ExpertItem& item, int choice) WARPFUSE_INLINE {
    const int tile = item.first_tile + lane_index();
    const T* inputs = product.input<T>(choice);
#pragma unroll 1
    for (int block = 0; block < matrix.blocks; block += most) {
      const int left = matrix.blocks - block;
      const ptx::LaneCopy copies[] = {
          copy_of_piece(matrix.layout, product.op.tile(item.expert, tile), block,
                        tile < matrix.tiles ? left : 0),
          {inputs + block * kBlockColumns, own_row,
           lane_index() < item.rows ? min(left, most) * kBlockRowBytes : 0}};
      ring.push(copies);
    }
  });
  ring.wait_until_in_flight(0);
}

// Rows that the item lacks are stale memory, which reaches no other row's sums.
template <class Block, int kRowTiles>
__device__ __forceinline__ void add_expert_chains(const ExpertsOp& op, int rows, RingConsumer& ring,
                                                  Accumulator (&totals)[kRowTiles]) {
  // The registers hold the products of four quantisation groups at once
  constexpr int kBlocks = piece_blocks(Block::kType);
  constexpr int kAtOnce = kBlocks * Block::kGroups > 4 ? ceil_div(4, Block::kGroups) : kBlocks;
  constexpr bool kHasSubscales = traits_of(Block::kType).subgroup > 0;
  const TileLayout layout = op.matrix.layout;
  const int own_inputs =
      buffer_bytes_for(layout) + lane_index() % kMmaRows * kPieceRowBytes + lane_index() / 8 * 16;
#pragma unroll 1
  for (int first = 0; first < op.matrix.blocks; first += op.chain_blocks) {
    Accumulator sums[kRowTiles] = {};
#pragma unroll 1
    for (int left = min(op.chain_blocks, op.matrix.blocks - first); left > 0; left -= kBlocks) {
      const uint32_t buffer = ring.acquire();
#pragma unroll(kHasSubscales ? 1 : kBlocks)
      for (int done = 0; done < kBlocks; done += kAtOnce) {
        const PieceBlocks<Block, kAtOnce> piece(layout, buffer, done);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          if (i > 0 && i * kMmaRows >= rows) break;
          piece.add_to(sums[i], left, [&](int block) {
            const uint32_t address =
                buffer + own_inputs + i * kMmaRows * kPieceRowBytes + block * kBlockRowBytes;
            return RowFragments{ptx::ldmatrix(address),
                                ptx::ldmatrix(address + kBlockRowBytes / 2)};
          });
        }
      }
      ring.release();
    }
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) sums[i] *= Block::kSumsFactor, totals[i] += sums[i];
  }
}

template <class T, int kRowTiles, class Items>
__device__ __forceinline__ void multiply_expert_items(const ExpertProduct& product,
                                                      const Items& items, const RingShape& shape) {
  const ExpertsOp& op = product.op;
  RingConsumer ring(shape);
  wait_for_prior_grid();
  for_each_expert_item(items, [&](const ExpertItem& item, int choice) WARPFUSE_INLINE {
    Accumulator totals[kRowTiles] = {};
    with_block_type<T, kAllStored>(op.matrix.layout, [&]<class Block>() WARPFUSE_INLINE {
      add_expert_chains<Block>(op, item.rows, ring, totals);
    });
    const int tile = item.first_tile + warp_index();
    if (tile >= op.matrix.tiles) return;
    const int pair = tile * kTilePairs + lane_index() / 4, first_row = lane_index() % 4 * 2;
    finish_choices<T, 2 * kRowTiles>(op, product.results, item.expert, pair, [&](int i) {
      const int row = first_row + i / 2 * kMmaRows + i % 2;
      return ChoiceSums{row < item.rows, __shfl_sync(kAllLanes, choice, row),
                        totals[i / 2].pair(i % 2)};
    });
  });
}

template <class T, int kRowTiles>
__global__ void __launch_bounds__(kBatchExpertThreads, ctas_that_fit(kRowTiles))
    batch_experts(const __grid_constant__ ExpertProduct product, const RingShape shape) {
  if constexpr (!kCompiledForSm75) {
    // The gated op lets later kernels start only once the routing is done. So the down projection
    // can read the experts' counts while the gated op still runs
    set_up_ring();
    if (product.op.gated) wait_for_prior_grid();
    launch_next_grid();
    int* const counts = decode_shared().expert_counts;
    for (int expert = threadIdx.x; expert < kMaxExperts; expert += kBatchExpertThreads)
      counts[expert] = __ldcg(product.lists.counts + expert);
    __syncthreads();

    const ExpertItems<kRowTiles * kMmaRows> items(product, counts);
    if (__shfl_sync(kAllLanes, warp_index(), 0) < kWorkerWarps) {
      multiply_expert_items<T, kRowTiles>(product, items, shape);
    } else {
      load_expert_items<T>(product, items, shape);
    }
  }
}

template <int kRowTiles>
auto batch_experts_kernel(DType dtype) {
  void (*kernel)(ExpertProduct, RingShape) = nullptr;
  with_16_bit_type(dtype, [&]<class T>() { kernel = batch_experts<T, kRowTiles>; });
  return kernel;
}

template <int kRowTiles>
void launch_items(const PassContext& context, const ExpertsOp& op, const Pass& pass) {
  constexpr int kRows = kRowTiles * kMmaRows;
  constexpr size_t kUsed = offsetof(DecodeShared, expert_counts) + kMaxExperts * sizeof(int);
  constexpr size_t kDriverBytes = 1024;  // of shared memory, for each CTA
  const int buffer_bytes = buffer_bytes_for(op.matrix.layout) + kRows * kPieceRowBytes;
  const auto ring_for = [&](int ctas) {
    return RingShape::fit(kUsed, buffer_bytes, context.shared_bytes / ctas - kDriverBytes);
  };
  const int each = ring_for(2).buffers > kFewestRingBuffers ? ctas_that_fit(kRowTiles) : 1;
  const int ctas = std::min(ExpertItems<kRows>::most(op, pass), each * context.multiprocessors);
  launch_dependent(context, batch_experts_kernel<kRowTiles>(context.dtype),
                   {ctas, kBatchExpertThreads, ring_for(each).end()}, ExpertProduct(context, op),
                   ring_for(each));
}

}  // namespace

void prepare_batch_experts(const PassContext& context) {
  for (const auto kernel :
       {batch_experts_kernel<1>(context.dtype), batch_experts_kernel<kMostRowTiles>(context.dtype)})
    allow_shared_memory(reinterpret_cast<const void*>(kernel), context.shared_bytes);
}

void launch_batch_experts(const PassContext& context, const ExpertsOp& op, const Pass& pass) {
  const bool mostly_fit = pass.row_count * op.chosen.value <= op.experts * kMmaRows * 3 / 4;
  if (mostly_fit || pass.row_count <= kMmaRows) return launch_items<1>(context, op, pass);
  launch_items<kMostRowTiles>(context, op, pass);
}

}  // namespace warpfuse::cuda
