// A Linear over many rows, with TMA and wgmma: persistent, warp-specialised, in clusters of two.
//
// Weights are the A operand, as in decode, so a thread holds a pair of outputs. Each output is
// summed over K in order, so it does not depend on the tile size or on the other rows.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/common/tensor_map.h"
#include "cuda/gemm/sm90_epilogue.cuh"
#include "cuda/gemm/sm90_mainloop.cuh"

namespace warpfuse::cuda {
namespace {

__device__ bool compiled_for_sm90 = kCompiledForSm90;

template <int kRows>
struct GemmShared {
  GemmPipeline<kRows> pipeline;
  EpilogueStaging staging[kConsumerGroups];
  RowScales<kRows> row_scales;
};

template <class T, int kRows>
class Sm90Gemm {
 public:
  __device__ __forceinline__ Sm90Gemm(const GemmArguments& arguments, GemmShared<kRows>& shared)
      : arguments_(arguments), shared_(shared), next_(shared.pipeline) {}

  // Of the producer's warpgroup, one warp drives TMA and another fetches the rows' scales.
  __device__ __forceinline__ void produce() {
    const int warp = warp_index() - kCtaTiles;
    if (warp == 0) {
      for_each_tile([&](WorkTile tile, uint32_t /*phase*/) {
        with_mainloop(tile, [](auto mainloop) { mainloop.produce(); });
        __syncwarp();
      });
    } else if (warp == 1 && RowScales<kRows>::needed(arguments_)) {
      for_each_tile(
          [&](WorkTile tile, uint32_t phase) { shared_.row_scales.fill(arguments_, tile, phase); });
    }
  }

  __device__ __forceinline__ void consume() {
    for_each_tile([&](WorkTile tile, uint32_t phase) WARPFUSE_INLINE {
      float sums[kRows / 2];
      with_mainloop(tile, [&](auto mainloop) WARPFUSE_INLINE { mainloop.consume(sums); });
      if (RowScales<kRows>::needed(arguments_)) shared_.row_scales.apply(sums, phase);
      GemmEpilogue<T, kRows>(arguments_, tile, shared_.staging).run(sums);
    });
  }

 private:
  // The tile scheduler. Rows vary fastest, so that the clusters that need the same weights read
  // them at the same time.
  template <class Visitor>
  __device__ __forceinline__ void for_each_tile(Visitor visit) const {
    const int across = ceil_div(arguments_.pass.row_count, kRows);
    const int count = across * ceil_div(arguments_.op.matrix.tiles, kClusterTiles);
    const int own_tiles = blockIdx.x % kClusterCtas * kCtaTiles;
    uint32_t phase = 0;
#pragma unroll 1
    for (int index = blockIdx.x / kClusterCtas; index < count; index += gridDim.x / kClusterCtas) {
      visit(WorkTile{index / across * kClusterTiles + own_tiles, index % across * kRows}, phase);
      phase ^= 1;
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void with_mainloop(WorkTile tile, Visitor visit) {
    if (arguments_.quantized) return visit(W8A8Mainloop<kRows>(arguments_, next_, tile));
    visit(A16Mainloop<T, kRows>(arguments_, next_, tile));
  }

  const GemmArguments& arguments_;
  GemmShared<kRows>& shared_;
  typename GemmPipeline<kRows>::Cursor next_;
};

template <class T, int kRows>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    sm90_gemm(const __grid_constant__ GemmArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Initialise the mbarriers, which the cluster's other CTA uses too, while the last kernel ends
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<GemmShared<kRows>*>(memory);
  if (threadIdx.x == 0) shared.row_scales.set_up(), shared.pipeline.set_up();
  ptx::cluster_sync();
  grid_dependency_sync();

  Sm90Gemm<T, kRows> gemm(arguments, shared);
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

template <int kRows>
GemmVariant variant(DType dtype, int block_cycles) {
  GemmVariant result{nullptr, sizeof(GemmShared<kRows>), kRows, block_cycles};
  with_16_bit_type(dtype, [&]<class T>() { result.kernel = sm90_gemm<T, kRows>; });
  return result;
}

std::array<GemmVariant, 3> gemm_variants(DType dtype) {
  return {variant<kLargestGemmRows>(dtype, 1024), variant<128>(dtype, 580),
          variant<64>(dtype, 400)};
}

CUtensorMap map_tiles(const PackedMatrix& matrix, uint32_t box_bytes) {
  const uint64_t tiles = matrix.tiles;
  return map_plain({matrix.data,
                    {matrix.tile_bytes() / 8, tiles, 1},
                    {matrix.tile_bytes(), tiles * matrix.tile_bytes()},
                    {box_bytes / 8, kCtaTiles, 1}});
}

CUtensorMap map_inputs(const PassContext& context, const PrefillOp& op, uint64_t rows,
                       uint32_t box_rows) {
  const void* inputs = op.quantized ? context.quantized_rows.codes : op.linear.operand<void>();
  const uint64_t row_bytes = op.linear.matrix.padded_inputs() * (op.quantized ? 1 : 2);
  return map_swizzled({inputs,
                       {row_bytes / 2, rows, static_cast<uint64_t>(op.quantized.planes())},
                       {row_bytes, row_bytes * rows},
                       {kBlockColumns, box_rows, 1}});
}

CUtensorMap map_residual(const LinearOp& op, uint64_t rows) {
  const uint64_t pairs = op.pairs();
  return map_plain({op.aux,
                    {pairs, rows, 1},
                    {8 * pairs, 8 * pairs * rows},
                    {kCtaTiles * kTilePairs, kPrefetchedRows, 1}});
}

}  // namespace

bool has_sm90_kernels(cudaStream_t stream) {
  bool result = false;
  check(cudaMemcpyFromSymbolAsync(&result, compiled_for_sm90, sizeof result, 0,
                                  cudaMemcpyDeviceToHost, stream),
        "loading the kernels");
  check(cudaStreamSynchronize(stream), "loading the kernels");
  return result;
}

void prepare_sm90_gemm(const PassContext& context) {
  for (const GemmVariant& each : gemm_variants(context.dtype)) {
    allow_shared_memory(reinterpret_cast<const void*>(each.kernel), each.shared_bytes);
  }
}

void launch_sm90_gemm(const PassContext& context, const PrefillOp& op, const Pass& pass,
                      const SplitNorm& norm) {
  // Choose the tile whose waves take the least time
  const LinearOp& linear = op.linear;
  const int clusters = std::max(context.multiprocessors / kClusterCtas, 1);
  const GemmVariant best =
      std::ranges::min(gemm_variants(context.dtype), {}, [&](const GemmVariant& each) {
        return int64_t{ceil_div(each.cluster_tiles(linear, pass), clusters)} * each.block_cycles;
      });

  // Describe the operands to TMA
  GemmArguments arguments{
      .inputs = map_inputs(context, op, pass.row_count, best.rows / kClusterCtas),
      .op = linear,
      .quantized = op.quantized,
      .quantized_rows = context.quantized_rows,
      .norm = norm,
      .pass = pass,
  };
  if (const TileLayout layout = linear.matrix.layout; op.quantized) {
    arguments.weights = map_tiles(op.quantized.matrix, kBlockBytes);
  } else {
    arguments.weights = map_tiles(linear.matrix, layout.block_bytes);
    if (layout.scale_bytes > 0) arguments.scales = map_tiles(linear.matrix, layout.scale_bytes);
  }
  if (linear.epilogue == Epilogue::kAddResidual)
    arguments.residual = map_residual(linear, pass.row_count);

  const int ctas = std::min(best.cluster_tiles(linear, pass), clusters) * kClusterCtas;
  launch_dependent(context, best.kernel, {ctas, kPipelineThreads, best.shared_bytes, kClusterCtas},
                   arguments);
}

}  // namespace warpfuse::cuda
