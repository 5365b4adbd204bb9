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
constexpr int kBatchExpertRows = 32;                      // of an item: one for each lane
constexpr int kBatchRowTiles = kBatchExpertRows / kMmaRows;

// A buffer of the ring has the workers' pieces, and then those columns of each row, padded across
// banks.
constexpr int kPieceRowBytes = kMostPieceBlocks * kBlockRowBytes + 16;

using BatchItems = ExpertItems<kBatchExpertRows>;

// Calls `visit(item, choice)` for the CTA's items. Lane r has the choice of row r, or of the last
// row.
template <class Visitor>
__device__ __forceinline__ void for_each_expert_item(const ExpertProduct& product, Visitor visit) {
  const BatchItems items(product);
  const int count = items.count();
#pragma unroll 1
  for (int index = blockIdx.x; index < count; index += gridDim.x) {
    const ExpertItem item = items[index];
    visit(item, __ldcg(item.choices + min(lane_index(), item.rows - 1)));
  }
}

template <class T>
__device__ __forceinline__ void load_expert_items(const ExpertProduct& product,
                                                  const RingShape& shape) {
  const PackedMatrix& matrix = product.op.matrix;
  const int most = iterations_per_buffer(matrix.layout);
  const int own_row = buffer_bytes_for(matrix.layout) + lane_index() * kPieceRowBytes;
  RingProducer ring(shape, shape.buffers, shape.buffers);
  for_each_expert_item(product, [&](const ExpertItem& item, int choice) WARPFUSE_INLINE {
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
template <class Block>
__device__ __forceinline__ void add_expert_chains(const ExpertsOp& op, int rows, RingConsumer& ring,
                                                  Accumulator (&totals)[kBatchRowTiles]) {
  // The registers hold the products of four quantisation groups at once
  constexpr int kBlocks = piece_blocks(Block::kType);
  constexpr int kAtOnce = kBlocks * Block::kGroups > 4 ? kBlocks / 2 : kBlocks;
  const TileLayout layout = op.matrix.layout;
  const int own_inputs =
      buffer_bytes_for(layout) + lane_index() % kMmaRows * kPieceRowBytes + lane_index() / 8 * 16;
#pragma unroll 1
  for (int first = 0; first < op.matrix.blocks; first += op.chain_blocks) {
    Accumulator sums[kBatchRowTiles] = {};
#pragma unroll 1
    for (int left = min(op.chain_blocks, op.matrix.blocks - first); left > 0; left -= kBlocks) {
      const uint32_t buffer = ring.acquire();
#pragma unroll
      for (int done = 0; done < kBlocks; done += kAtOnce) {
        const PieceBlocks<Block, kAtOnce> piece(layout, buffer, done);
#pragma unroll
        for (int i = 0; i < kBatchRowTiles; ++i) {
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
    for (int i = 0; i < kBatchRowTiles; ++i) sums[i] *= Block::kSumsFactor, totals[i] += sums[i];
  }
}

template <class T>
__device__ __forceinline__ void multiply_expert_items(const ExpertProduct& product,
                                                      const RingShape& shape) {
  const ExpertsOp& op = product.op;
  RingConsumer ring(shape);
  for_each_expert_item(product, [&](const ExpertItem& item, int choice) WARPFUSE_INLINE {
    Accumulator totals[kBatchRowTiles] = {};
    with_block_type<T, kTypesOfExperts>(op.matrix.layout, [&]<class Block>() WARPFUSE_INLINE {
      add_expert_chains<Block>(op, item.rows, ring, totals);
    });
    const int tile = item.first_tile + warp_index();
    if (tile >= op.matrix.tiles) return;
    const int pair = tile * kTilePairs + lane_index() / 4, first_row = lane_index() % 4 * 2;
    finish_choices<T, 2 * kBatchRowTiles>(op, product.results, item.expert, pair, [&](int i) {
      const int row = first_row + i / 2 * kMmaRows + i % 2;
      return ChoiceSums{row < item.rows, __shfl_sync(kAllLanes, choice, row),
                        totals[i / 2].pair(i % 2)};
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kBatchExpertThreads, 1)
    batch_experts(const __grid_constant__ ExpertProduct product, const RingShape shape) {
  set_up_ring();
  __syncthreads();
  grid_dependency_sync();
  if (__shfl_sync(kAllLanes, warp_index(), 0) < kWorkerWarps) {
    multiply_expert_items<T>(product, shape);
  } else {
    load_expert_items<T>(product, shape);
  }
}

auto batch_experts_kernel(DType dtype) {
  void (*kernel)(ExpertProduct, RingShape) = nullptr;
  with_16_bit_type(dtype, [&]<class T>() { kernel = batch_experts<T>; });
  return kernel;
}

}  // namespace

void prepare_batch_experts(const PassContext& context) {
  allow_shared_memory(reinterpret_cast<const void*>(batch_experts_kernel(context.dtype)),
                      context.shared_bytes);
}

void launch_batch_experts(const PassContext& context, const ExpertsOp& op, const Pass& pass) {
  const int rows = std::min(round_up(pass.row_count, kMmaRows), kBatchExpertRows);
  const int buffer_bytes = buffer_bytes_for(op.matrix.layout) + rows * kPieceRowBytes;
  const RingShape ring =
      RingShape::fit(offsetof(DecodeShared, work), buffer_bytes, context.shared_bytes);
  const int ctas = std::min(BatchItems::most(op, pass), context.multiprocessors);
  launch_dependent(context, batch_experts_kernel(context.dtype),
                   {ctas, kBatchExpertThreads, ring.end()}, ExpertProduct(context, op), ring);
}

}  // namespace warpfuse::cuda
