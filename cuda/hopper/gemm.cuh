// A Linear over many rows, with wgmma. Weights are the A operand, as in decode, so a thread holds a
// pair of outputs. Each output is summed over the inputs in their order, so it does not depend on
// the tile size or on the other rows.
#pragma once

#include "cuda/hopper/gemm_epilogue.cuh"
#include "cuda/hopper/narrow_product.cuh"
#include "cuda/hopper/row_scales.cuh"
#include "cuda/hopper/wide_product.cuh"

namespace warpfuse::cuda {

template <int kRows>
struct GemmShared {
  GemmPipeline<kRows> pipeline;
  Tray trays[kConsumerGroups];
  RowScales<kRows> row_scales;

  __device__ __forceinline__ void set_up() { row_scales.set_up(), pipeline.set_up(); }
};

template <class T, int kRows>
class HopperGemm {
 public:
  __device__ __forceinline__ HopperGemm(const GemmArguments& arguments, GemmShared<kRows>& shared)
      : arguments_(arguments), shared_(shared), next_(shared.pipeline) {}

  __device__ __forceinline__ void produce() {
    const int warp = warp_index() - kCtaTiles;
    if (warp == 0) {
      for_each_piece([&](Piece piece, uint32_t /*lap*/) {
        with_product(piece, [](auto product) { product.produce(); });
        __syncwarp();
      });
    } else if (warp == 1 && RowScales<kRows>::needed(arguments_)) {
      for_each_piece(
          [&](Piece piece, uint32_t lap) { shared_.row_scales.fill(arguments_, piece, lap); });
    }
  }

  __device__ __forceinline__ void consume() {
    for_each_piece([&](Piece piece, uint32_t lap) WARPFUSE_INLINE {
      float sums[kRows / 2];
      with_product(piece, [&](auto product) WARPFUSE_INLINE { product.consume(sums); });
      if (RowScales<kRows>::needed(arguments_)) shared_.row_scales.apply(sums, lap);
      GemmEpilogue<T, kRows>(arguments_, piece, shared_.trays).finish(sums);
    });
  }

 private:
  // Rows vary fastest, so that the clusters that need the same weights read them at the same time.
  template <class Visitor>
  __device__ __forceinline__ void for_each_piece(Visitor visit) const {
    const int across = ceil_div(arguments_.pass.row_count, kRows);
    const int pieces = across * ceil_div(arguments_.op.matrix.tiles, kClusterTiles);
    const int own_tiles = blockIdx.x % kClusterCtas * kCtaTiles;
    uint32_t lap = 0;
#pragma unroll 1
    for (int piece = blockIdx.x / kClusterCtas; piece < pieces; piece += gridDim.x / kClusterCtas) {
      visit(Piece{piece / across * kClusterTiles + own_tiles, piece % across * kRows}, lap);
      lap ^= 1;
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void with_product(Piece piece, Visitor visit) {
    if (arguments_.quantized) return visit(NarrowProduct<kRows>(arguments_, next_, piece));
    visit(WideProduct<T, kRows>(arguments_, next_, piece));
  }

  const GemmArguments& arguments_;
  GemmShared<kRows>& shared_;
  typename GemmPipeline<kRows>::Cursor next_;
};

}  // namespace warpfuse::cuda
