// A Linear over many rows, with wgmma. Weights are the A operand, as in decode, so a thread holds a
// pair of outputs and codes are unpacked in registers. Each output is summed over the inputs in
// their order, so it does not depend on the tile size or on the other rows.
#pragma once

#include "cuda/hopper/gemm_epilogue.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/prefill/launch.cuh"
#include "cuda/stages/unpack.cuh"

namespace warpfuse::cuda {

// A CTA takes a tile of weights for each consumer warp. A cluster's CTAs share their rows.
inline constexpr int kCtaTiles = kConsumerThreads / 32;
inline constexpr int kClusterCtas = 2;
inline constexpr int kClusterTiles = kClusterCtas * kCtaTiles;

inline constexpr int kPrefetchedRows = 8;

struct GemmArguments {
  CUtensorMap inputs, weights, scales, residual;
  LinearOp op;
  Workspace space;
  Pass pass;
};

// A stage has one block of each tile, or their codes and then their scales, and then the rows.
inline constexpr int kStagedScales = kCtaTiles * kBlockBytes / 2;
inline constexpr int kStagedRows = kCtaTiles * kBlockBytes;

template <int kRows, int kStageBytes = kStagedRows + kRows * kLineBytes>
using GemmPipeline = Pipeline<(200 << 10) / kStageBytes, kStageBytes, kClusterCtas>;

template <class T, int kRows>
class HopperGemm {
 public:
  __device__ __forceinline__ HopperGemm(const GemmArguments& arguments,
                                        const GemmPipeline<kRows>& pipeline)
      : arguments_(arguments), matrix_(arguments.op.matrix), next_(pipeline) {}

  __device__ __forceinline__ void produce() {
    constexpr int kOwnRows = kRows / kClusterCtas;
    const TileLayout layout = matrix_.layout;
    const int share = blockIdx.x % kClusterCtas * kOwnRows;
    for_each_piece([&](int first_tile, int first_row) {
      for (int block = 0; block < matrix_.blocks; ++block, next_.advance()) {
        next_.claim(kCtaTiles * (layout.block_bytes + layout.scale_bytes) + kRows * kLineBytes);
        const uint32_t stage = next_.data();
        ptx::copy_box(stage, arguments_.weights, {layout.block_offset(block) / 8, first_tile, 0},
                      next_.filled());
        if (layout.codes != Codes::kNone) {
          ptx::copy_box(stage + kStagedScales, arguments_.scales,
                        {layout.scales_offset(block) / 8, first_tile, 0}, next_.filled());
        }
        ptx::broadcast_box<kClusterCtas>(
            stage + kStagedRows + share * kLineBytes, arguments_.inputs,
            {block * kBlockColumns, first_row + share, 0}, next_.filled());
        if (arguments_.op.finish == Finish::kAddToResidual)
          prefetch_residual(first_tile, first_row, matrix_.blocks - 1 - block);
      }
    });
  }

  __device__ __forceinline__ void consume() {
    for_each_piece([&](int first_tile, int first_row) {
      Sums sums = {};
      ptx::pin(sums);
      with_codes(matrix_.layout.codes, [&]<Codes kCodes>() {
        if constexpr (kCodes == Codes::kNone) {
          multiply_plain(sums);
        } else {
          multiply_coded<kCodes>(sums);
        }
      });
      const int tile = first_tile + warp_index();
      if (tile >= matrix_.tiles) return;
      with_finish(arguments_.op, [&]<Finish kFinish, Activation kActivation>() {
        finish_rows<T, kFinish, kActivation>(sums, arguments_.op, arguments_.space, arguments_.pass,
                                             tile, first_row);
      });
    });
  }

 private:
  using Cursor = typename GemmPipeline<kRows>::Cursor;
  using Sums = float[kRows / 2];
  static constexpr int kStepBytes = kLineBytes / kBlockSteps;

  // Rows vary fastest, so that the clusters that need the same weights read them at the same time.
  template <class Visitor>
  __device__ __forceinline__ void for_each_piece(Visitor visit) const {
    const unsigned across = ceil_div(arguments_.pass.row_count, kRows);
    const unsigned pieces = across * ceil_div(matrix_.tiles, kClusterTiles);
#pragma unroll 1
    for (unsigned piece = blockIdx.x / kClusterCtas; piece < pieces;
         piece += gridDim.x / kClusterCtas) {
      visit(piece / across * kClusterTiles + blockIdx.x % kClusterCtas * kCtaTiles,
            piece % across * kRows);
    }
  }

  // All CTAs reach their epilogues at once, which memory could not keep up with. So the last blocks
  // each bring a few rows of the residual into L2.
  __device__ __forceinline__ void prefetch_residual(int first_tile, int first_row,
                                                    int blocks_left) const {
    const int row = blocks_left * kPrefetchedRows;
    if (row < kRows)
      ptx::prefetch_box(arguments_.residual, {first_tile * kTilePairs, first_row + row, 0});
  }

  // A block's products are issued before those of the block before it have finished.
  __device__ __forceinline__ void multiply_plain(Sums& sums) {
    const int own_weights = warpgroup_index() * ptx::kWarpgroupRows * kLineBytes;
    Cursor previous = next_;
#pragma unroll 1
    for (int block = 0; block < matrix_.blocks; ++block) {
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
    const TileLayout layout = matrix_.layout;
#pragma unroll 1
    for (int block = 0; block < matrix_.blocks; ++block, next_.advance()) {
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

  const GemmArguments& arguments_;
  const PackedMatrix& matrix_;
  Cursor next_;
};

}  // namespace warpfuse::cuda
