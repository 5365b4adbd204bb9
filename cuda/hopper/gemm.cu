// The wgmma GEMM's kernel, and the choice of its tile.
#include <algorithm>

#include "cuda/hopper/gemm.cuh"
#include "cuda/hopper/tensor_map.h"
#include "cuda/pass/kernels.h"
#include "cuda/pass/launch.cuh"

namespace warpfuse::cuda {
namespace {

__device__ bool compiled_for_hopper = kCompiledForHopper;

template <class T, int kRows>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    hopper_gemm(const __grid_constant__ GemmArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<GemmShared<kRows>*>(memory);
  if (threadIdx.x == 0) shared.set_up();
  ptx::sync_cluster();
  wait_for_earlier_kernels();
  HopperGemm<T, kRows> gemm(arguments, shared);
  run_roles([&] { gemm.produce(); }, [&]() WARPFUSE_INLINE { gemm.consume(); });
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
          sizeof(GemmShared<kRows>), kRows, block_cycles};
}

std::array<Variant, 3> variants(DType precision) {
  return {variant<kLargestGemmRows>(precision, 1024), variant<128>(precision, 580),
          variant<64>(precision, 400)};
}

CUtensorMap map_tiles(const PackedMatrix& matrix, uint32_t box_bytes) {
  const uint64_t tiles = matrix.tiles;
  return map_words({matrix.data,
                    {matrix.tile_bytes() / 8, tiles, 1},
                    {matrix.tile_bytes(), tiles * matrix.tile_bytes()},
                    {box_bytes / 8, kCtaTiles, 1}});
}

CUtensorMap map_inputs(const PrefillContext& context, const PrefillOp& op, uint64_t rows,
                       uint32_t box_rows) {
  const void* inputs =
      op.quantized ? context.quantized_rows.codes : context.space.operand<void>(op.linear);
  const uint64_t row_bytes = op.linear.matrix.padded_inputs() * (op.quantized ? 1 : 2);
  return map_lines({inputs,
                    {row_bytes / 2, rows, static_cast<uint64_t>(op.quantized.code_lines())},
                    {row_bytes, row_bytes * rows},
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

void launch_hopper_gemm(const PrefillContext& context, const PrefillOp& op, SplitNorm norm,
                        const Pass& pass) {
  const LinearOp& linear = op.linear;
  const int clusters = std::max(context.multiprocessors / kClusterCtas, 1);
  const Variant best = std::ranges::min(variants(context.precision), {}, [&](const Variant& each) {
    return int64_t{ceil_div(each.pieces(linear, pass), clusters)} * each.block_cycles;
  });
  GemmArguments arguments{
      .inputs = map_inputs(context, op, pass.row_count, best.rows / kClusterCtas),
      .op = linear,
      .quantized = op.quantized,
      .quantized_rows = context.quantized_rows,
      .norm = norm,
      .space = context.space,
      .pass = pass,
  };
  if (const TileLayout layout = linear.matrix.layout; op.quantized) {
    arguments.weights = map_tiles(op.quantized.matrix, kBlockBytes);
  } else {
    arguments.weights = map_tiles(linear.matrix, layout.block_bytes);
    if (layout.codes != Codes::kNone)
      arguments.scales = map_tiles(linear.matrix, layout.scale_bytes);
  }
  if (linear.finish == Finish::kAddToResidual)
    arguments.residual = map_residual(linear, pass.row_count);
  const int ctas = std::min(best.pieces(linear, pass), clusters) * kClusterCtas;
  launch_early(context, best.kernel, {ctas, kPipelineThreads, best.shared_bytes, kClusterCtas},
               arguments);
}

}  // namespace warpfuse::cuda
