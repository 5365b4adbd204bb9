// The sm_90 GEMM's loops over K. Each has a producer's side and a consumer's.
#pragma once

#include "cuda/common/dequantize.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/gemm/sm90_tile.cuh"

namespace warpfuse::cuda {

// For 16-bit inputs, and weights in 16 bits, W8A16 or W4A16. A K tile is one block.
template <class T, int kRows, unsigned kStored = kAllStored>
class A16Mainloop : TileLoads<kRows> {
  using Loads = TileLoads<kRows>;
  using Loads::arguments_, Loads::next_;
  using Sums = float[kRows / 2];

 public:
  using Loads::Loads;

  __device__ __forceinline__ void produce() {
    if (!is_producer()) return;
    const TileLayout layout = matrix().layout;
    for (int block = 0; block < matrix().blocks; ++block, next_.advance()) {
      this->load_rows(block, 0, layout.block_bytes + layout.scale_bytes);
      this->load_weights(arguments_.weights, layout.block_offset(block), 0);
      if (layout.scale_bytes > 0)
        this->load_weights(arguments_.scales, layout.scales_offset(block), kScalesOffset);
      this->prefetch_residual(matrix().blocks - 1 - block);
    }
  }

  __device__ __forceinline__ void consume(Sums& sums) {
    ptx::clear(sums);
    with_packed_type<kStored>(matrix().layout.type, [&]<QuantType kType>() WARPFUSE_INLINE {
      if constexpr (kType == QuantType::kNone) {
        multiply_plain(sums);
      } else {
        multiply_quantized<kType>(sums);
      }
    });
  }

 private:
  // Whether two blocks of dequantised weights fit in registers. With more rows, or with a
  // checkpoint's own types compiled in, ptxas runs short and serialises the wgmmas.
  static constexpr bool kHoldsTwoBlocks = kRows < kLargestGemmRows && kStored == 0;

  __device__ __forceinline__ const PackedMatrix& matrix() const { return arguments_.op.matrix; }

  // Both operands come from shared memory.
  __device__ __forceinline__ void multiply_plain(Sums& sums) {
    const int own_weights = ptx::warpgroup_index() * ptx::kWarpgroupRows * kBlockRowBytes;
    auto previous = next_;
#pragma unroll 1
    for (int block = 0; block < matrix().blocks; ++block) {
      // Issue this block's wgmmas before those of the last have finished
      const uint32_t buffer = next_.acquire();
      const auto weights = ptx::MatrixDescriptor::at(buffer + own_weights);
      const auto rows = ptx::MatrixDescriptor::at(buffer + kRowsOffset);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kBlockSteps; ++step) {
        ptx::wgmma<T>(sums, weights + step * kStepBytes, rows + step * kStepBytes, true);
      }
      ptx::wgmma_commit();

      // Free the last block's buffer
      ptx::wgmma_wait<1>();
      if (block > 0) previous.release();
      previous = next_;
      next_.advance();
    }
    ptx::wgmma_wait<0>();
    ptx::fence_operands(sums);
    previous.release();
  }

  // The weights are wgmma's register operand. One warpgroup dequantises while the other multiplies.
  template <QuantType kType>
  __device__ __forceinline__ void multiply_quantized(Sums& sums) {
    int block = 0;
    if constexpr (kHoldsTwoBlocks) block = multiply_in_pairs<kType>(sums);
#pragma unroll 1
    for (; block < matrix().blocks; ++block, next_.advance()) {
      start_block<kType>(sums);
      ptx::wgmma_wait<0>();  // since the next block needs the same registers
      next_.release();
    }
    ptx::fence_operands(sums);
  }

  // Dequantises each block while the wgmmas of the one before run. Returns how many it took.
  template <QuantType kType>
  __device__ __forceinline__ int multiply_in_pairs(Sums& sums) {
    if (matrix().blocks < 2) return 0;
    auto previous = next_;
    int block = 0;
#pragma unroll 1
    for (; block + 2 <= matrix().blocks; block += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        start_block<kType>(sums);
        ptx::wgmma_wait<1>();
        if (block + i > 0) previous.release();
        previous = next_;
        next_.advance();
      }
    }
    ptx::wgmma_wait<0>();
    previous.release();
    return block;
  }

  template <QuantType kType>
  __device__ __forceinline__ void start_block(Sums& sums) const {
    // Dequantise
    const TileLayout layout = matrix().layout;
    const uint32_t buffer = next_.acquire();
    ptx::Fragment weights[kBlockSteps];
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      weights[step] = dequantize_step<T, kType>(
          layout, buffer + warp_index() * layout.block_bytes,
          buffer + kScalesOffset + warp_index() * layout.scale_bytes, step);
    }

    // Issue the wgmmas
    const auto rows = ptx::MatrixDescriptor::at(buffer + kRowsOffset);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step)
      ptx::wgmma<T>(sums, weights[step], rows + step * kStepBytes, true);
    ptx::wgmma_commit();
  }
};

// For QuantizedRows and 8-bit weights, which the tensor cores multiply as they are. A K tile is two
// blocks.
template <int kRows>
class W8A8Mainloop : TileLoads<kRows> {
  using Loads = TileLoads<kRows>;
  using Loads::arguments_, Loads::next_, Loads::tile_;
  using Sums = float[kRows / 2];

 public:
  using Loads::Loads;

  __device__ __forceinline__ void produce() {
    uint64_t outliers = outlier_tiles();
    if (!is_producer()) return;
    for (; outliers != 0; outliers &= outliers - 1) load(__ffsll(outliers) - 1, 1);
    for (int k_tile = 0; k_tile < k_tiles(); ++k_tile) {
      load(k_tile, 0);
      this->prefetch_residual(k_tiles() - 1 - k_tile);
    }
  }

  // Leaves out the rows' scales.
  __device__ __forceinline__ void consume(Sums& sums) {
    with_packed_type(matrix().layout.type, [&]<QuantType kType>() WARPFUSE_INLINE {
      if constexpr (kType == QuantType::kFp8) {
        multiply_fp8(sums);
      } else if constexpr (kType == QuantType::kInt8) {
        multiply_int8(sums);
      } else {
        static_assert(bits_of(kType) != 8, "only 8-bit weights take quantised inputs");
        __builtin_unreachable();
      }
    });
  }

 private:
  static constexpr int kTileBlocks = kByteTileColumns / kBlockColumns;

  __device__ __forceinline__ const PackedMatrix& matrix() const {
    return arguments_.quantized.matrix;
  }
  __device__ __forceinline__ int k_tiles() const { return ceil_div(matrix().blocks, kTileBlocks); }

  // The K tiles in which any of the rows has an outlier. A whole warp calls it.
  __device__ __forceinline__ uint64_t outlier_tiles() const {
    if (!arguments_.quantized.inputs.keeps_outliers) return 0;
    uint64_t tiles = 0;
#pragma unroll
    for (int i = 0; i < kRows; i += 32) {
      const int row = min(tile_.first_row + i + lane_index(), arguments_.pass.row_count - 1);
      tiles |= __ldcg(arguments_.quantized_rows.outlier_tiles + row);
    }
    return reduce_lanes(tiles, [](uint64_t a, uint64_t b) { return a | b; });
  }

  __device__ __forceinline__ void load(int k_tile, int plane) {
    this->load_rows(k_tile, plane, kBlockBytes);
    this->load_weights(arguments_.weights, matrix().layout.block_offset(k_tile * kTileBlocks), 0);
    next_.advance();
  }

  // Of the lane's pair of outputs.
  __device__ __forceinline__ float2 weight_scales(int k_tile) const {
    const int tile = min(tile_.first_tile + warp_index(), matrix().tiles - 1);
    const uint2 words = __ldg(reinterpret_cast<const uint2*>(
        matrix().scale_of(tile * kBlockRows + lane_index() / 4 * 2, k_tile * kByteTileColumns)));
    return {GroupScale{words.x}.scale(), GroupScale{words.y}.scale()};
  }

  // The same, but clear of zero, so that one can divide by them.
  __device__ __forceinline__ float2 units(int k_tile) const {
    constexpr float kSmallest = 0x1p-70F;
    const auto [first, second] = weight_scales(k_tile);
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

  // There are no registers for a second accumulator. So the sums count in units of the current
  // group's scale, and in the end in ones.
  __device__ __forceinline__ void multiply_fp8(Sums& sums) {
    const int group_tiles = arguments_.quantized.per_channel
                                ? k_tiles()
                                : (1 << matrix().layout.group_shift) / kTileBlocks;
    float2 unit = units(0);
    ptx::clear(sums);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles(); k_tile += group_tiles) {
      const int end = min(k_tile + group_tiles, k_tiles());
      const float2 next_unit = end < k_tiles() ? units(end) : float2{1, 1};
      multiply(sums, end - k_tile);
      scale_outputs(
          sums, {unit.x * ptx::fast_inverse(next_unit.x), unit.y * ptx::fast_inverse(next_unit.y)},
          sums);
      ptx::fence_operands(sums);
      unit = next_unit;
    }
  }

  // The outliers' high bytes go first. The sums are exact, so the K tiles that only other rows need
  // change nothing.
  __device__ __forceinline__ void multiply_int8(Sums& sums) {
    const float2 scales = weight_scales(0);
    int totals[kRows / 2];
    ptx::clear(totals);
    if (const int count = __popcll(outlier_tiles()); count > 0) {
      multiply(totals, count);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) totals[i] *= 256;
      ptx::fence_operands(totals);
    }
    multiply(totals, k_tiles());
    scale_outputs(totals, scales, sums);
  }

  // Goes through `count` buffers. Each block's codes are loaded while the wgmmas of the one before
  // run.
  template <class Sum>
  __device__ __forceinline__ void multiply(Sum (&sums)[kRows / 2], int count) {
    auto previous = next_;
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const uint32_t buffer = next_.acquire();
      start_block(sums, buffer, 0);
      ptx::wgmma_wait<1>();
      if (index > 0) previous.release();
      start_block(sums, buffer, 1);
      ptx::wgmma_wait<1>();
      previous = next_;
      next_.advance();
    }
    ptx::wgmma_wait<0>();
    ptx::fence_operands(sums);
    previous.release();
  }

  template <class Sum>
  __device__ __forceinline__ static void start_block(Sum (&sums)[kRows / 2], uint32_t buffer,
                                                     int block) {
    // Load the codes. Flipping the top bit subtracts INT8's zero point
    constexpr int kSteps = kBlockSteps / kTileBlocks;
    constexpr uint32_t kZeros = std::is_same_v<Sum, int> ? kMiddleCode * 0x01010101U : 0;
    const uint32_t codes = buffer + warp_index() * kBlockBytes + lane_index() * 16;
    const auto rows = ptx::MatrixDescriptor::at(buffer + kRowsOffset);
    ptx::Fragment weights[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      weights[i] = ptx::ldmatrix(codes + (block * kSteps + i) * kBlockRows * kStepBytes);
#pragma unroll
      for (uint32_t& word : weights[i].reg) word ^= kZeros;
    }

    // Issue the wgmmas
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      ptx::wgmma_8bit(sums, weights[i], rows + (block * kSteps + i) * kStepBytes, true);
    ptx::wgmma_commit();
  }
};

}  // namespace warpfuse::cuda
