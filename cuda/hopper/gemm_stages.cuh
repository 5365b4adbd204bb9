// What the parts of the wgmma GEMM share: its arguments, its pieces, and its stages of operands.
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/pass/pass.h"
#include "cuda/ptx/copy.cuh"

namespace warpfuse::cuda {

// A CTA takes a tile of weights for each consumer warp. A cluster's CTAs share their rows.
inline constexpr int kCtaTiles = kConsumerThreads / 32;
inline constexpr int kClusterCtas = 2;
inline constexpr int kClusterTiles = kClusterCtas * kCtaTiles;

inline constexpr int kPrefetchedRows = 8;

struct GemmArguments {
  CUtensorMap inputs, weights, scales, residual;
  LinearOp op;
  QuantizedProduct quantized;
  QuantizedRows quantized_rows;
  SplitNorm norm;
  Workspace space;
  Pass pass;
};

// A CTA's kCtaTiles by some rows. Both may reach past the end.
struct Piece {
  int first_tile, first_row;
};

// A stage has kBlockBytes of room for each tile's weights, and then a line of each row.
inline constexpr int kStagedRows = kCtaTiles * kBlockBytes;

template <int kRows, int kStageBytes = kStagedRows + kRows * kLineBytes>
using GemmPipeline = Pipeline<(192 << 10) / kStageBytes, kStageBytes, kClusterCtas>;

template <int kRows>
class GemmStages {
 public:
  using Cursor = typename GemmPipeline<kRows>::Cursor;

  __device__ __forceinline__ GemmStages(const GemmArguments& arguments, Cursor& next, Piece piece)
      : arguments_(arguments), next_(next), piece_(piece) {}

 protected:
  // Starts on the next stage with the rows' line `index`, from a plane of the inputs.
  __device__ __forceinline__ void request_rows(int index, int plane, int tile_bytes) const {
    const int share = blockIdx.x % kClusterCtas * (kRows / kClusterCtas);
    next_.claim(kCtaTiles * tile_bytes + kRows * kLineBytes);
    ptx::broadcast_box<kClusterCtas>(
        next_.data() + kStagedRows + share * kLineBytes, arguments_.inputs,
        {index * kBlockColumns, piece_.first_row + share, plane}, next_.filled());
  }

  // `from` counts bytes of a tile, and `to` bytes of the stage. The CTAs that want these weights
  // run together, while the rows are wanted again by every wave, so the weights leave L2 first.
  __device__ __forceinline__ void request_tiles(const CUtensorMap& map, int from, int to) const {
    ptx::copy_box(next_.data() + to, map, int3{from / 8, piece_.first_tile, 0}, next_.filled(),
                  ptx::evict_first_policy());
  }

  // All CTAs reach their epilogues at once, which memory could not keep up with. So the last stages
  // each bring a few rows of the residual into L2.
  __device__ __forceinline__ void prefetch_residual(int stages_left) const {
    const int row = stages_left * kPrefetchedRows;
    if (arguments_.op.finish != Finish::kAddToResidual || row >= kRows) return;
    ptx::prefetch_box(arguments_.residual,
                      {piece_.first_tile * kTilePairs, piece_.first_row + row, 0});
  }

  const GemmArguments& arguments_;
  Cursor& next_;
  const Piece piece_;
};

}  // namespace warpfuse::cuda
