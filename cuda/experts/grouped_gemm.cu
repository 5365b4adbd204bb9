// The experts' products for a prompt, as one grouped GEMM. A CTA takes one work item, and gathers
// its rows by cp.async. Two CTAs share a multiprocessor, so one multiplies while the other
// dequantises.
//
// Weights are the A operand, from registers, so wgmma and mma.sync leave the same accumulators.
// Each output is summed over K in order, so it does not depend on the other rows.
#include "cuda/common/dequantize.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/ptx/wgmma.cuh"
#include "cuda/experts/epilogue.cuh"
#include "cuda/experts/experts.h"
#include "cuda/experts/work_items.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kGroupedThreads = 32 * kItemTiles;
constexpr int kGroupedRows = 128;
constexpr int kProductRows = 32;  // wgmma's N, to a multiple of which an item's rows are rounded up

// A pipeline stage has a block of the rows, and then one of each tile with its scales.
template <QuantType kType>
struct GroupedShape {
  static constexpr int kRowBytes = kGroupedRows * kBlockRowBytes;
  static constexpr int kScaleSets = kType == QuantType::kNone ? 0 : most_scale_sets(kType);
  static constexpr int kTileBytes =
      kBlockElements * packed_bits(kType) / 8 + kScaleSets * kScaleSetBytes;
  static constexpr int kStageBytes =
      round_up(kRowBytes + kItemTiles * kTileBytes, ptx::kSwizzleBytes);
  static constexpr int kStages = (96 << 10) / kStageBytes;
  static constexpr int kChoicesOffset = kStages * kStageBytes;
  static constexpr size_t kSharedBytes = kChoicesOffset + kGroupedRows * sizeof(int);
  static_assert(kStages >= 3);
};

template <class T, QuantType kType>
class GroupedGemm {
  using Shape = GroupedShape<kType>;
  using Weights = SharedBlock<T, kType>;
  using Steps = ptx::Fragment[kBlockSteps];
  using Sums = float[kProductRows / 2];

 public:
  // Tiles past the end repeat the last one, and their results are dropped.
  __device__ __forceinline__ GroupedGemm(const ExpertProduct& product, const ExpertItem& item,
                                         std::byte* shared)
      : product_(product),
        item_(item),
        choices_(reinterpret_cast<int*>(shared + Shape::kChoicesOffset)),
        stages_(ptx::shared_address(shared)),
        weights_(
            product.op.tile(item.expert, min(item.first_tile + warp_index(), matrix().tiles - 1))) {
    if (threadIdx.x < kGroupedRows)
      choices_[threadIdx.x] = __ldcg(item.choices + min(threadIdx.x, item.rows - 1));
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i)
      inputs_[i] = product.input<T>(choices_[copied_row(i)]) + threadIdx.x % 8 * 8;
  }

  __device__ __forceinline__ void run() {
    // Fill the pipeline
#pragma unroll
    for (int block = 0; block < Shape::kStages - 1; ++block) request(block);
#pragma unroll
    for (Sums& sums : sums_) ptx::clear(sums);

#pragma unroll 1
    for (int block = 0; block < matrix().blocks; ++block) {
      // Mainloop. The barrier also frees the stage of the block before
      ptx::cp_async_wait<Shape::kStages - 2>();
      ptx::fence_proxy_async();
      __syncthreads();
      request(block + Shape::kStages - 1);
      Steps weights;
#pragma unroll
      for (int step = 0; step < kBlockSteps; ++step) weights[step] = load_weights(block, step);
      multiply(weights, stage(block));
    }

    // Epilogue. Lane 4g + t has pair g, for rows 2t and 2t + 1 of every eight
    const int tile = item_.first_tile + warp_index();
    if (tile >= matrix().tiles) return;
    const int pair = tile * kTilePairs + lane_index() / 4, first_row = lane_index() % 4 * 2;
    finish_choices<T, kGroupedRows / 4>(
        product_.op, product_.results, item_.expert, pair, [&](int i) {
          const int row = first_row + i / 2 * 8 + i % 2;
          const float* sums = sums_[i / 8] + i % 8 / 2 * 4 + i % 2;
          return ChoiceSums{row < item_.rows, choices_[row], {sums[0], sums[2]}};
        });
  }

 private:
  static constexpr int kRowCopies =
      kGroupedRows * 8 / kGroupedThreads;  // of 16 bytes, by each thread

  __device__ __forceinline__ const PackedMatrix& matrix() const { return product_.op.matrix; }

  __device__ __forceinline__ static int copied_row(int index) {
    return (index * kGroupedThreads + threadIdx.x) / 8;
  }

  __device__ __forceinline__ uint32_t stage(unsigned block) const {
    return stages_ + block % Shape::kStages * Shape::kStageBytes;
  }
  __device__ __forceinline__ uint32_t own_weights(int block) const {
    return stage(block) + Shape::kRowBytes + warp_index() * Shape::kTileBytes;
  }

  // Rows that the item lacks keep whatever the stage held, which reaches no other row's sums.
  __device__ __forceinline__ void request(int block) const {
    if (block < matrix().blocks) {
#pragma unroll
      for (int i = 0; i < kRowCopies; ++i) {
        const uint32_t to = stage(block) + 2 * index_in_block(copied_row(i), threadIdx.x % 8 * 8);
        if (copied_row(i) < item_.rows) ptx::cp_async_16(to, inputs_[i] + block * kBlockColumns);
      }
#pragma unroll
      for (int done = 0; done < Shape::kTileBytes; done += 32 * 16) {
        const int at = done + lane_index() * 16;
        if (done + 32 * 16 <= Weights::kCodeBytes || Weights::has_byte(matrix().layout, at))
          ptx::cp_async_16(own_weights(block) + at,
                           weights_ + Weights::source(matrix().layout, block, at));
      }
    }
    ptx::cp_async_commit();
  }

  __device__ __forceinline__ ptx::Fragment load_weights(int block, int step) const {
    const uint32_t codes = own_weights(block);
    if constexpr (Weights::kPlain) {
      return ptx::load_fragment(codes, step);
    } else {
      return dequantize_step<T, kType>(matrix().layout, codes, codes + Weights::kCodeBytes, step);
    }
  }

  // Adds one block to the sums of as many products as the item has rows for.
  template <int kProducts = kGroupedRows / kProductRows>
  __device__ __forceinline__ void multiply(const Steps& weights, uint32_t rows) {
    if constexpr (kProducts > 1) {
      if (item_.rows <= (kProducts - 1) * kProductRows)
        return multiply<kProducts - 1>(weights, rows);
    }
    if constexpr (kCompiledForSm90) ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kProducts; ++i)
        add_step(sums_[i], weights[step], rows + i * kProductRows * kBlockRowBytes, step);
    }
    if constexpr (kCompiledForSm90) {
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
#pragma unroll
      for (Sums& sums : sums_) ptx::fence_operands(sums);
    }
  }

  __device__ __forceinline__ static void add_step(Sums& sums, const ptx::Fragment& weights,
                                                  uint32_t rows, int step) {
    if constexpr (kCompiledForSm90) {
      ptx::wgmma<T>(sums, weights, ptx::MatrixDescriptor::at(rows) + step * kStepBytes, true);
    } else {
#pragma unroll
      for (int block = 0; block < kProductRows / kBlockRows; ++block) {
        ptx::mma<T>(reinterpret_cast<float (&)[2][4]>(sums[8 * block]), weights,
                    ptx::load_b_fragment(rows + block * kBlockBytes, step));
      }
    }
  }

  const ExpertProduct& product_;
  const ExpertItem item_;
  int* const choices_;  // in shared memory
  const uint32_t stages_;
  const std::byte* const weights_;  // the warp's tile
  const T* inputs_[kRowCopies];
  Sums sums_[kGroupedRows / kProductRows];
};

template <class T, QuantType kType>
__global__ void __launch_bounds__(kGroupedThreads, 2)
    grouped_gemm(const __grid_constant__ ExpertProduct product) {
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte memory[];
  grid_dependency_sync();
  const ExpertItems<kGroupedRows> items(product, product.lists.counts);
  if (blockIdx.x < items.count()) GroupedGemm<T, kType>(product, items[blockIdx.x], memory).run();
}

struct GroupedVariant {
  void (*kernel)(ExpertProduct);
  size_t shared_bytes;
};

GroupedVariant grouped_variant(DType dtype, const ExpertsOp& op) {
  GroupedVariant variant{};
  with_16_bit_type(dtype, [&]<class T>() {
    with_packed_type<kAllStored>(op.matrix.layout.type, [&]<QuantType kType>() {
      variant = {grouped_gemm<T, kType>, GroupedShape<kType>::kSharedBytes};
    });
  });
  return variant;
}

}  // namespace

void prepare_grouped_gemm(const PassContext& context, const ExpertsOp& op) {
  const auto [kernel, shared_bytes] = grouped_variant(context.dtype, op);
  allow_shared_memory(reinterpret_cast<const void*>(kernel), shared_bytes);
}

void launch_grouped_gemm(const PassContext& context, const ExpertsOp& op, const Pass& pass) {
  const auto [kernel, shared_bytes] = grouped_variant(context.dtype, op);
  launch_dependent(context, kernel,
                   {ExpertItems<kGroupedRows>::most(op, pass), kGroupedThreads, shared_bytes},
                   ExpertProduct(context, op));
}

}  // namespace warpfuse::cuda
