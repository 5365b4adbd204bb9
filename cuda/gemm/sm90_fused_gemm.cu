// An RMSNorm, a product and a GELU on many rows, as one launch of the sm_90 GEMM.
//
// The norm commutes with the product. Its gain goes into the weights, the rows' squares are added
// up from shared memory while the tensor cores work, and the epilogue scales each row.
#include "cuda/gemm/sm90_kernel.cuh"

namespace warpfuse::cuda {
namespace {

// A consumer thread's share of the norm of a work tile. Four lanes share a row in any size of tile,
// so the order of its sum is fixed.
template <class T, int kRows>
class TileNorm {
 public:
  __device__ __forceinline__ TileNorm(const FusedNorm& norm, int blocks, bool has_new_rows)
      : norm_(norm), blocks_(blocks), has_new_rows_(has_new_rows) {
    load_gains(0);
  }

  __device__ __forceinline__ void scale_columns(ptx::Fragment& weights, int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      weights.reg[i] = ptx::multiply_pairs<T>(weights.reg[i], gains_[2 * step + i / 2]);
  }

  __device__ __forceinline__ void read(uint32_t rows, int block) {
    load_gains(min(block + 1, blocks_ - 1));
    if (!has_new_rows_) return;
#pragma unroll
    for (int i = 0; i < 2 * kOwnRows; ++i) {
      const int column = lane_index() % 4 * 16 + i % 2 * 8;
      const uint4 words = ptx::load_shared_vector(rows + i / 2 * kRowStep * kBlockRowBytes +
                                                  2 * index_in_block(own_row(0), column));
#pragma unroll
      for (const uint32_t word : {words.x, words.y, words.z, words.w}) {
        const auto [first, second] = unpack_pair<T>(word);
        squares_[i] = fmaf(first, first, fmaf(second, second, squares_[i]));
      }
    }
  }

  __device__ __forceinline__ void share_scales(RowScales<kRows>& scales) const {
    using Barrier = ptx::NamedBarrier<1 + kConsumerGroups, kConsumerThreads>;
    if (!has_new_rows_) return;
    Barrier::sync();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float total = sum_lanes<4>(squares_[2 * i] + squares_[2 * i + 1]);
      const float scale = rsqrtf(total / (blocks_ * kBlockColumns) + norm_.epsilon);
      if (lane_index() % 4 == 0) scales[own_row(i)] = scale;
    }
    Barrier::sync();
  }

 private:
  static constexpr int kRowStep = kConsumerThreads / 4;
  static constexpr int kOwnRows = kRows / kRowStep;

  __device__ __forceinline__ static int own_row(int index) {
    return index * kRowStep + threadIdx.x / 4;
  }

  // Those of the lane's columns in an A operand.
  __device__ __forceinline__ void load_gains(int block) {
    with_type(norm_.dtype, [&]<class Gain>() WARPFUSE_INLINE {
      const auto* pairs =
          static_cast<const Pair<Gain>*>(norm_.gain) + block * kBlockColumns / 2 + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < 2 * kBlockSteps; ++i) {
        if constexpr (std::is_same_v<Gain, T>) {
          gains_[i] = __ldg(pairs + 4 * i);
        } else {
          const auto [first, second] = unpack_pair<Gain>(__ldg(pairs + 4 * i));
          gains_[i] = pack_pair<T>(first, second);
        }
      }
    });
  }

  const FusedNorm& norm_;
  const int blocks_;
  const bool has_new_rows_;  // or else the scales of the last tile serve again
  uint32_t gains_[2 * kBlockSteps];
  float squares_[2 * kOwnRows] = {};
};

template <class T, int kRows>
class FusedGemm {
  using Sums = float[kRows / 2];
  using Norm = TileNorm<T, kRows>;

 public:
  __device__ __forceinline__ FusedGemm(const GemmArguments& arguments, GemmShared<kRows>& shared)
      : arguments_(arguments), shared_(shared), next_(shared.pipeline) {}

  __device__ __forceinline__ void produce() {
    if (warp_index() == kCtaTiles + 1) warm_gain();
    if (!is_producer()) return;
    for_each_tile<kRows>(arguments_, [&](WorkTile tile, uint32_t /*phase*/) {
      A16Mainloop<T, kRows>(arguments_, next_, tile).produce();
    });
  }

  __device__ __forceinline__ void consume() {
    int last_row = -1;
    for_each_tile<kRows>(arguments_, [&](WorkTile tile, uint32_t /*phase*/) WARPFUSE_INLINE {
      Sums sums;
      ptx::clear(sums);
      Norm norm(arguments_.fused_norm, matrix().blocks, tile.first_row != last_row);
      last_row = tile.first_row;
      with_packed_type(matrix().layout.type,
                       [&]<QuantType kType>() WARPFUSE_INLINE { multiply<kType>(sums, norm); });

      norm.share_scales(shared_.row_scales);
      shared_.row_scales.multiply(sums);
#pragma unroll
      for (float& sum : sums) sum = activate<T>(Activation::kGeluTanh, sum);
      GemmEpilogue<T, kRows>(arguments_, tile, shared_.staging).store(sums);
    });
  }

 private:
  __device__ __forceinline__ const PackedMatrix& matrix() const { return arguments_.op.matrix; }

  // Each block would otherwise wait for its gains to come from L2.
  __device__ __forceinline__ void warm_gain() const {
    const FusedNorm& norm = arguments_.fused_norm;
    const int bytes = matrix().padded_inputs() * (norm.dtype == DType::kF32 ? 4 : 2);
    for (int offset = 32 * lane_index(); offset < bytes; offset += 32 * 32)
      ptx::prefetch_to_l1(static_cast<const std::byte*>(norm.gain) + offset);
  }

  template <QuantType kType>
  __device__ __forceinline__ void multiply(Sums& sums, Norm& norm) {
    multiply_by_halves(next_, sums, matrix().blocks,
                       [&](uint32_t buffer, int half, int block) WARPFUSE_INLINE {
                         start_half<kType>(sums, buffer, half, norm);
                         if (half == 1) norm.read(buffer + kRowsOffset, block);
                       });
  }

  template <QuantType kType>
  __device__ __forceinline__ void start_half(Sums& sums, uint32_t buffer, int half,
                                             const Norm& norm) const {
    // Dequantise, and fold the gain in
    const TileLayout layout = matrix().layout;
    const uint32_t codes = buffer + warp_index() * layout.block_bytes;
    ptx::Fragment weights[2];
    if constexpr (kType == QuantType::kNone) {
#pragma unroll
      for (int i = 0; i < 2; ++i) weights[i] = ptx::load_fragment(codes, 2 * half + i);
    } else {
      const uint2 scales = load_scale_words<kType>(
          layout, buffer + kScalesOffset + warp_index() * layout.scale_bytes, half);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        weights[i] = dequantize_step<T, kType>(codes, scales, 2 * half + i);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) norm.scale_columns(weights[i], 2 * half + i);

    // Issue the wgmmas
    const auto rows = ptx::MatrixDescriptor::at(buffer + kRowsOffset);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::wgmma<T>(sums, weights[i], rows + (2 * half + i) * kStepBytes, true);
    ptx::wgmma_commit();
  }

  const GemmArguments& arguments_;
  GemmShared<kRows>& shared_;
  typename GemmPipeline<kRows>::Cursor next_;
};

}  // namespace

void launch_sm90_fused_gemm(const PassContext& context, const LinearOp& op, const FusedNorm& norm,
                            int rows) {
  const GemmVariants variants = gemm_variants<FusedGemm>(context.dtype);
  prepare_variants(variants);
  launch_best_variant(context, variants,
                      {.op = op, .fused_norm = norm, .pass = {.row_count = rows}});
}

}  // namespace warpfuse::cuda
