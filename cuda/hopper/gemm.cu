// The wgmma GEMM's kernel, and the choice of its tile.
#include <algorithm>

#include "cuda/hopper/gemm.cuh"
#include "cuda/hopper/tensor_map.h"
#include "cuda/prefill/kernels.h"

namespace warpfuse::cuda {
namespace {

__device__ bool compiled_for_hopper = kCompiledForHopper;

template <class T, int kRows>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    hopper_gemm(const __grid_constant__ GemmArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte shared[];
  auto& pipeline = *reinterpret_cast<GemmPipeline<kRows>*>(shared);
  if (threadIdx.x == 0) pipeline.set_up();
  ptx::sync_cluster();
  wait_for_earlier_kernels();
  HopperGemm<T, kRows> gemm(arguments, pipeline);
  run_roles([&] { gemm.produce(); }, [&] { gemm.consume(); });
  ptx::sync_cluster();  // the other CTA may still release a stage here
#endif
}

struct Variant {
  void (*kernel)(GemmArguments);
  size_t shared_bytes;
  int rows;
  int block_cycles;  // roughly: copies set the pace of the smaller tiles

  int pieces(const LinearOp& op, const Pass& pass) const {
    return ceil_div(pass.row_count, rows) * ceil_div(op.matrix.tiles, kClusterTiles);
  }
};

template <int kRows>
Variant variant(DType precision, int block_cycles) {
  return {precision == DType::kF16 ? hopper_gemm<__half, kRows> : hopper_gemm<__nv_bfloat16, kRows>,
          sizeof(GemmPipeline<kRows>), kRows, block_cycles};
}

std::array<Variant, 3> variants(DType precision) {
  return {variant<256>(precision, 1024), variant<128>(precision, 580), variant<64>(precision, 400)};
}

CUtensorMap map_tiles(const PackedMatrix& matrix, uint32_t box_bytes) {
  const uint64_t tiles = matrix.tiles;
  return map_words({matrix.data,
                    {matrix.tile_bytes() / 8, tiles, 1},
                    {matrix.tile_bytes(), tiles * matrix.tile_bytes()},
                    {box_bytes / 8, kCtaTiles, 1}});
}

CUtensorMap map_inputs(const void* inputs, uint64_t columns, uint64_t rows, uint32_t box_rows) {
  return map_lines({inputs,
                    {columns, rows, 1},
                    {2 * columns, 2 * columns * rows},
                    {kBlockColumns, box_rows, 1}});
}

CUtensorMap map_residual(const LinearOp& op, uint64_t rows) {
  const uint64_t pairs = op.pairs();
  return map_words({op.residual,
                    {pairs, rows, 1},
                    {8 * pairs, 8 * pairs * rows},
                    {kCtaTiles * kTilePairs, kPrefetchedRows, 1}});
}

}  // namespace

bool has_hopper_kernels(cudaStream_t stream) {
  bool result = false;
  check(cudaMemcpyFromSymbolAsync(&result, compiled_for_hopper, sizeof result, 0,
                                  cudaMemcpyDeviceToHost, stream),
        "loading the kernels");
  check(cudaStreamSynchronize(stream), "loading the kernels");
  return result;
}

void prepare_hopper_gemm(const PrefillContext& context) {
  for (const Variant& each : variants(context.precision)) {
    allow_shared_memory(reinterpret_cast<const void*>(each.kernel), each.shared_bytes);
  }
}

void launch_hopper_gemm(const PrefillContext& context, const LinearOp& op, const Pass& pass) {
  const int clusters = std::max(context.multiprocessors / kClusterCtas, 1);
  const Variant best = std::ranges::min(variants(context.precision), {}, [&](const Variant& each) {
    return int64_t{ceil_div(each.pieces(op, pass), clusters)} * each.block_cycles;
  });
  const PackedMatrix& matrix = op.matrix;
  const bool quantized = matrix.layout.codes != Codes::kNone;
  const GemmArguments arguments{
      .inputs = map_inputs(context.space.operand<void>(op), matrix.padded_inputs(), pass.row_count,
                           best.rows / kClusterCtas),
      .weights = map_tiles(matrix, matrix.layout.block_bytes),
      .scales = quantized ? map_tiles(matrix, matrix.layout.scale_bytes) : CUtensorMap{},
      .residual =
          op.finish == Finish::kAddToResidual ? map_residual(op, pass.row_count) : CUtensorMap{},
      .op = op,
      .space = context.space,
      .pass = pass,
  };
  const int ctas = std::min(best.pieces(op, pass), clusters) * kClusterCtas;
  launch_early(context, best.kernel, {ctas, kPipelineThreads, best.shared_bytes, kClusterCtas},
               arguments);
}

}  // namespace warpfuse::cuda
