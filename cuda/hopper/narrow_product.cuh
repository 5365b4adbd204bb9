// A piece's sums from QuantizedRows and 8-bit weights, which the tensor cores multiply as they are.
// A stage is a span: two blocks of each tile.
#pragma once

#include "cuda/hopper/gemm_stages.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/stages/element.cuh"

namespace warpfuse::cuda {

template <int kRows>
class NarrowProduct : GemmStages<kRows> {
  using Stages = GemmStages<kRows>;
  using Stages::arguments_, Stages::next_, Stages::piece_;
  using Sums = float[kRows / 2];

 public:
  using Stages::Stages;

  __device__ __forceinline__ void produce() {
    uint64_t outliers = outlier_spans();
    if (!is_producer()) return;
    for (; outliers != 0; outliers &= outliers - 1) request(__ffsll(outliers) - 1, 1);
    for (int span = 0; span < spans(); ++span) {
      request(span, 0);
      this->prefetch_residual(spans() - 1 - span);
    }
  }

  // Leaves out the rows' scales.
  __device__ __forceinline__ void consume(Sums& sums) {
    matrix().layout.codes == Codes::kFp8 ? multiply_fp8(sums) : multiply_int8(sums);
  }

 private:
  static constexpr int kSpanBlocks = kSpanColumns / kBlockColumns;

  __device__ __forceinline__ const PackedMatrix& matrix() const {
    return arguments_.quantized.matrix;
  }
  __device__ __forceinline__ int spans() const { return ceil_div(matrix().blocks, kSpanBlocks); }

  // In which any of the piece's rows has an outlier. A whole warp calls it.
  __device__ __forceinline__ uint64_t outlier_spans() const {
    if (!arguments_.quantized.inputs.keeps_outliers) return 0;
    uint64_t spans = 0;
#pragma unroll
    for (int i = 0; i < kRows; i += 32) {
      const int row = min(piece_.first_row + i + lane_index(), arguments_.pass.row_count - 1);
      spans |= __ldcg(arguments_.quantized_rows.outlier_spans + row);
    }
    const auto of_all = [](uint32_t bits) { return uint64_t{__reduce_or_sync(kAllLanes, bits)}; };
    return of_all(spans >> 32) << 32 | of_all(spans);
  }

  __device__ __forceinline__ void request(int span, int plane) {
    this->request_rows(span, plane, kBlockBytes);
    this->request_tiles(arguments_.weights, matrix().layout.block_offset(span * kSpanBlocks), 0);
    next_.advance();
  }

  // Of the lane's pair of outputs.
  __device__ __forceinline__ float2 weight_scales(int span) const {
    const int tile = min(piece_.first_tile + warp_index(), matrix().tiles - 1);
    const uint2 words = __ldg(reinterpret_cast<const uint2*>(
        matrix().scale_of(tile * kBlockRows + lane_index() / 4 * 2, span * kSpanColumns)));
    return {GroupScale{words.x}.scale(), GroupScale{words.y}.scale()};
  }

  // The same, but clear of zero, so that one can divide by them.
  __device__ __forceinline__ float2 units(int span) const {
    constexpr float kSmallest = 0x1p-70F;
    const auto [first, second] = weight_scales(span);
    return {fabsf(first) < kSmallest ? kSmallest : first,
            fabsf(second) < kSmallest ? kSmallest : second};
  }

  template <class Sum>
  __device__ __forceinline__ static void scale_outputs(const Sum (&from)[kRows / 2], float2 factors,
                                                       Sums& to) {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      to[i] = static_cast<float>(from[i]) * (i % 4 < 2 ? factors.x : factors.y);
  }

  // The sums count in units of the current group's scale, and in the end in ones.
  __device__ __forceinline__ void multiply_fp8(Sums& sums) {
    const int group_spans = arguments_.quantized.per_channel
                                ? spans()
                                : (1 << matrix().layout.cell_shift) / kSpanBlocks;
    float2 unit = units(0);
    ptx::clear(sums);
#pragma unroll 1
    for (int span = 0; span < spans(); span += group_spans) {
      const int end = min(span + group_spans, spans());
      const float2 next_unit = end < spans() ? units(end) : float2{1, 1};
      multiply(sums, end - span);
      scale_outputs(
          sums, {unit.x * ptx::fast_inverse(next_unit.x), unit.y * ptx::fast_inverse(next_unit.y)},
          sums);
      ptx::pin(sums);
      unit = next_unit;
    }
  }

  // The outliers' high bytes go first. The sums are exact, so the spans that only other rows need
  // change nothing.
  __device__ __forceinline__ void multiply_int8(Sums& sums) {
    const float2 scales = weight_scales(0);
    int totals[kRows / 2];
    ptx::clear(totals);
    if (const int count = __popcll(outlier_spans()); count > 0) {
      multiply(totals, count);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) totals[i] *= 256;
      ptx::pin(totals);
    }
    multiply(totals, spans());
    scale_outputs(totals, scales, sums);
  }

  // A block's weights are read while the products of the block before it run.
  template <class Sum>
  __device__ __forceinline__ void multiply(Sum (&sums)[kRows / 2], int count) {
    auto previous = next_;
#pragma unroll 1
    for (int done = 0; done < count; ++done) {
      const uint32_t stage = next_.acquire();
      start_block(sums, stage, 0);
      ptx::wait_products<1>();
      if (done > 0) previous.release();
      start_block(sums, stage, 1);
      ptx::wait_products<1>();
      previous = next_;
      next_.advance();
    }
    ptx::wait_products<0>();
    ptx::pin(sums);
    previous.release();
  }

  template <class Sum>
  __device__ __forceinline__ static void start_block(Sum (&sums)[kRows / 2], uint32_t stage,
                                                     int block) {
    constexpr int kSteps = kBlockSteps / kSpanBlocks;
    constexpr uint32_t kZeros = std::is_same_v<Sum, int> ? kMiddleCode * 0x01010101U : 0;
    const uint32_t codes = stage + warp_index() * kBlockBytes + lane_index() * 16;
    const auto rows = ptx::SharedOperand::at(stage + kStagedRows);
    ptx::Fragment weights[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      weights[i] = ptx::load_matrices(codes + (block * kSteps + i) * kBlockRows * kStepBytes);
#pragma unroll
      for (uint32_t& word : weights[i].quarter) word ^= kZeros;
    }
    ptx::begin_products();
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      ptx::wgmma_bytes(sums, weights[i], rows + (block * kSteps + i) * kStepBytes, true);
    ptx::commit_products();
  }
};

}  // namespace warpfuse::cuda
