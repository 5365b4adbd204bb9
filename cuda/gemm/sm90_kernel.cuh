// The frame of the sm_90 GEMMs: persistent, warp-specialised, in clusters of two, and compiled for
// three sizes of tile.
#pragma once

#include <array>

#include "cuda/common/launch.cuh"
#include "cuda/gemm/sm90_epilogue.cuh"
#include "cuda/gemm/sm90_mainloop.cuh"

namespace warpfuse::cuda {

template <int kRows>
struct GemmShared {
  GemmPipeline<kRows> pipeline;
  EpilogueStaging staging[kConsumerGroups];
  RowScales<kRows> row_scales;
};

// The tile scheduler. Rows vary fastest, so that the clusters that need the same weights read them
// at the same time.
template <int kRows, class Visitor>
__device__ __forceinline__ void for_each_tile(const GemmArguments& arguments, Visitor visit) {
  const int across = ceil_div(arguments.pass.row_count, kRows);
  const int count = across * ceil_div(arguments.op.matrix.tiles, kClusterTiles);
  const int own_tiles = blockIdx.x % kClusterCtas * kCtaTiles;
  uint32_t phase = 0;
#pragma unroll 1
  for (int index = blockIdx.x / kClusterCtas; index < count; index += gridDim.x / kClusterCtas) {
    visit(WorkTile{index / across * kClusterTiles + own_tiles, index % across * kRows}, phase);
    phase ^= 1;
  }
}

// A Gemm has a produce() and a consume().
template <template <class, int> class Gemm, class T, int kRows>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    sm90_gemm(const __grid_constant__ GemmArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Initialise the mbarriers, which the cluster's other CTA uses too, while the last kernel ends
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<GemmShared<kRows>*>(memory);
  if (threadIdx.x == 0) shared.row_scales.set_up(), shared.pipeline.set_up();
  ptx::cluster_sync();
  grid_dependency_sync();

  Gemm<T, kRows> gemm(arguments, shared);
  run_roles([&] { gemm.produce(); }, [&]() WARPFUSE_INLINE { gemm.consume(); });
  ptx::cluster_sync();  // the other CTA may still release a buffer here
#endif
}

struct GemmVariant {
  void (*kernel)(GemmArguments);
  size_t shared_bytes;
  int rows;
  int block_cycles;  // roughly: copies set the pace of the smaller tiles

  int cluster_tiles(const LinearOp& op, const Pass& pass) const {
    return ceil_div(pass.row_count, rows) * ceil_div(op.matrix.tiles, kClusterTiles);
  }
};

using GemmVariants = std::array<GemmVariant, 3>;

template <template <class, int> class Gemm>
GemmVariants gemm_variants(DType dtype) {
  const auto variant = [&]<int kRows>(int block_cycles) {
    GemmVariant result{nullptr, sizeof(GemmShared<kRows>), kRows, block_cycles};
    with_16_bit_type(dtype, [&]<class T>() { result.kernel = sm90_gemm<Gemm, T, kRows>; });
    return result;
  };
  return {variant.template operator()<kLargestGemmRows>(1024),
          variant.template operator()<128>(580), variant.template operator()<64>(400)};
}

void prepare_variants(const GemmVariants& variants);

// It adds the tensor maps to the arguments.
void launch_best_variant(const LaunchContext& context, const GemmVariants& variants,
                         GemmArguments arguments);

}  // namespace warpfuse::cuda
