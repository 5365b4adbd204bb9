// A piece's sums from 16-bit inputs. A stage is a block of each tile, and codes are unpacked in
// registers.
#pragma once

#include "cuda/hopper/gemm_stages.cuh"
#include "cuda/stages/unpack.cuh"

namespace warpfuse::cuda {

template <class T, int kRows>
class WideProduct : GemmStages<kRows> {
  using Stages = GemmStages<kRows>;
  using Stages::arguments_, Stages::next_;
  using Sums = float[kRows / 2];

 public:
  using Stages::Stages;

  __device__ __forceinline__ void produce() {
    if (!is_producer()) return;
    const TileLayout layout = matrix().layout;
    for (int block = 0; block < matrix().blocks; ++block, next_.advance()) {
      this->request_rows(block, 0, layout.block_bytes + layout.scale_bytes);
      this->request_tiles(arguments_.weights, layout.block_offset(block), 0);
      if (layout.codes != Codes::kNone)
        this->request_tiles(arguments_.scales, layout.scales_offset(block), kStagedScales);
      this->prefetch_residual(matrix().blocks - 1 - block);
    }
  }

  __device__ __forceinline__ void consume(Sums& sums) {
    ptx::clear(sums);
    with_codes(matrix().layout.codes, [&]<Codes kCodes>() WARPFUSE_INLINE {
      if constexpr (kCodes == Codes::kNone) {
        multiply_plain(sums);
      } else {
        multiply_coded<kCodes>(sums);
      }
    });
  }

 private:
  static constexpr int kStagedScales = kStagedRows / 2;

  __device__ __forceinline__ const PackedMatrix& matrix() const { return arguments_.op.matrix; }

  // A block's products are issued before those of the block before it have finished.
  __device__ __forceinline__ void multiply_plain(Sums& sums) {
    const int own_weights = ptx::warpgroup_index() * ptx::kWarpgroupRows * kLineBytes;
    auto previous = next_;
#pragma unroll 1
    for (int block = 0; block < matrix().blocks; ++block) {
      const uint32_t stage = next_.acquire();
      const auto weights = ptx::SharedOperand::at(stage + own_weights);
      const auto rows = ptx::SharedOperand::at(stage + kStagedRows);
      ptx::begin_products();
#pragma unroll
      for (int step = 0; step < kBlockSteps; ++step) {
        ptx::wgmma<T>(sums, weights + step * kStepBytes, rows + step * kStepBytes, true);
      }
      ptx::commit_products();
      ptx::wait_products<1>();
      if (block > 0) previous.release();
      previous = next_;
      next_.advance();
    }
    ptx::wait_products<0>();
    ptx::pin(sums);
    previous.release();
  }

  // One warpgroup unpacks while the other's products run.
  template <Codes kCodes>
  __device__ __forceinline__ void multiply_coded(Sums& sums) {
    const TileLayout layout = matrix().layout;
#pragma unroll 1
    for (int block = 0; block < matrix().blocks; ++block, next_.advance()) {
      const uint32_t stage = next_.acquire();
      const auto rows = ptx::SharedOperand::at(stage + kStagedRows);
      ptx::Fragment weights[kBlockSteps];
#pragma unroll
      for (int step = 0; step < kBlockSteps; ++step) {
        weights[step] = dequantize_step<T, kCodes>(
            layout, stage + warp_index() * layout.block_bytes,
            stage + kStagedScales + warp_index() * layout.scale_bytes, step);
      }
      ptx::begin_products();
#pragma unroll
      for (int step = 0; step < kBlockSteps; ++step) {
        ptx::wgmma<T>(sums, weights[step], rows + step * kStepBytes, true);
      }
      ptx::commit_products();
      ptx::wait_products<0>();
      next_.release();
    }
    ptx::pin(sums);
  }
};

}  // namespace warpfuse::cuda
