// A Linear over many rows, with TMA and wgmma.
//
// Weights are the A operand, as in decode, so a thread holds a pair of outputs. Each output is
// summed over K in order, so it does not depend on the tile size or on the other rows.
#include <algorithm>

#include "cuda/common/tensor_map.h"
#include "cuda/gemm/sm90_kernel.cuh"

namespace warpfuse::cuda {
namespace {

__device__ bool compiled_for_sm90 = kCompiledForSm90;

template <class T, int kRows>
class PrefillGemm {
 public:
  __device__ __forceinline__ PrefillGemm(const GemmArguments& arguments, GemmShared<kRows>& shared)
      : arguments_(arguments), shared_(shared), next_(shared.pipeline) {}

  // Of the producer's warpgroup, one warp drives TMA and another fetches the rows' scales.
  __device__ __forceinline__ void produce() {
    const int warp = warp_index() - kCtaTiles;
    if (warp == 0) {
      for_each_tile<kRows>(arguments_, [&](WorkTile tile, uint32_t /*phase*/) {
        with_mainloop(tile, [](auto mainloop) { mainloop.produce(); });
        __syncwarp();
      });
    } else if (warp == 1 && RowScales<kRows>::needed(arguments_)) {
      for_each_tile<kRows>(arguments_, [&](WorkTile tile, uint32_t phase) {
        shared_.row_scales.fill(arguments_, tile, phase);
      });
    }
  }

  __device__ __forceinline__ void consume() {
    for_each_tile<kRows>(arguments_, [&](WorkTile tile, uint32_t phase) WARPFUSE_INLINE {
      float sums[kRows / 2];
      with_mainloop(tile, [&](auto mainloop) WARPFUSE_INLINE { mainloop.consume(sums); });
      if (RowScales<kRows>::needed(arguments_)) shared_.row_scales.apply(sums, phase);
      GemmEpilogue<T, kRows>(arguments_, tile, shared_.staging).run(sums);
    });
  }

 private:
  template <class Visitor>
  __device__ __forceinline__ void with_mainloop(WorkTile tile, Visitor visit) {
    if (arguments_.quantized) return visit(W8A8Mainloop<kRows>(arguments_, next_, tile));
    visit(A16Mainloop<T, kRows>(arguments_, next_, tile));
  }

  const GemmArguments& arguments_;
  GemmShared<kRows>& shared_;
  typename GemmPipeline<kRows>::Cursor next_;
};

CUtensorMap map_tiles(const PackedMatrix& matrix, uint32_t box_bytes) {
  const uint64_t tiles = matrix.tiles;
  return map_plain({matrix.data,
                    {matrix.tile_bytes() / 8, tiles, 1},
                    {matrix.tile_bytes(), tiles * matrix.tile_bytes()},
                    {box_bytes / 8, kCtaTiles, 1}});
}

CUtensorMap map_inputs(const GemmArguments& arguments, uint32_t box_rows) {
  const QuantizedProduct& quantized = arguments.quantized;
  const void* inputs = quantized ? arguments.quantized_rows.codes : arguments.op.operand<void>();
  const uint64_t row_bytes = arguments.op.matrix.padded_inputs() * (quantized ? 1 : 2);
  const uint64_t rows = arguments.pass.row_count;
  return map_swizzled({inputs,
                       {row_bytes / 2, rows, static_cast<uint64_t>(quantized.planes())},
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

// For a kernel with a barrier across its grid. A GPU may hold fewer clusters at once than it has
// multiprocessors for.
void launch_cooperative(const LaunchContext& context, const GemmVariant& variant, int ctas,
                        const GemmArguments& arguments) {
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeClusterDimension},
                                       {cudaLaunchAttributeCooperative}};
  attributes[0].val.clusterDim = {kClusterCtas, 1, 1};
  attributes[1].val.cooperative = 1;
  cudaLaunchConfig_t config{
      dim3(ctas), dim3(kPipelineThreads), variant.shared_bytes, context.stream, attributes, 2};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, variant.kernel, &config), "launching a kernel");
  config.gridDim.x = std::min(ctas, clusters * kClusterCtas);
  check(cudaLaunchKernelEx(&config, variant.kernel, arguments), "launching a kernel");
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

void prepare_variants(const GemmVariants& variants) {
  for (const GemmVariant& each : variants)
    allow_shared_memory(reinterpret_cast<const void*>(each.kernel), each.shared_bytes);
}

void launch_best_variant(const LaunchContext& context, const GemmVariants& variants,
                         GemmArguments arguments) {
  // Choose the tile whose waves take the least time
  const LinearOp& linear = arguments.op;
  const Pass& pass = arguments.pass;
  const int clusters = std::max(context.multiprocessors / kClusterCtas, 1);
  const GemmVariant best = std::ranges::min(variants, {}, [&](const GemmVariant& each) {
    return int64_t{ceil_div(each.cluster_tiles(linear, pass), clusters)} * each.block_cycles;
  });

  // Describe the operands to TMA
  arguments.inputs = map_inputs(arguments, best.rows / kClusterCtas);
  if (const TileLayout layout = linear.matrix.layout; arguments.quantized) {
    arguments.weights = map_tiles(arguments.quantized.matrix, kBlockBytes);
  } else {
    arguments.weights = map_tiles(linear.matrix, layout.block_bytes);
    if (layout.scale_bytes > 0) arguments.scales = map_tiles(linear.matrix, layout.scale_bytes);
  }
  if (linear.epilogue == Epilogue::kAddResidual)
    arguments.residual = map_residual(linear, pass.row_count);

  // As few clusters as take no more waves
  const int tiles = best.cluster_tiles(linear, pass);
  const int ctas = ceil_div(tiles, ceil_div(tiles, clusters)) * kClusterCtas;
  if (arguments.fused_norm.input != nullptr)
    return launch_cooperative(context, best, ctas, arguments);
  launch_dependent(context, best.kernel, {ctas, kPipelineThreads, best.shared_bytes, kClusterCtas},
                   arguments);
}

void prepare_sm90_gemm(const PassContext& context) {
  prepare_variants(gemm_variants<PrefillGemm>(context.dtype));
}

void launch_sm90_gemm(const PassContext& context, const PassOp& op, const Pass& pass,
                      const SplitNorm& norm) {
  launch_best_variant(context, gemm_variants<PrefillGemm>(context.dtype),
                      {.op = op.linear,
                       .quantized = op.quantized,
                       .quantized_rows = context.quantized_rows,
                       .norm = norm,
                       .pass = pass});
}

}  // namespace warpfuse::cuda
