// The wgmma flash attention's kernel and its launch.
#include <algorithm>

#include "cuda/hopper/attention.cuh"
#include "cuda/hopper/tensor_map.h"
#include "cuda/prefill/kernels.h"

namespace warpfuse::cuda {
namespace {

template <class T, int kSlabs>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    hopper_attention(const __grid_constant__ AttentionArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<AttentionShared<kSlabs>*>(memory);
  if (threadIdx.x == 0) shared.queries.set_up(), shared.keys.set_up(), shared.values.set_up();
  __syncthreads();
  wait_for_earlier_kernels();
  HopperAttention<T, kSlabs> attention(arguments, shared);
  run_roles([&] { attention.produce(); }, [&] { attention.consume(); });
#endif
}

auto choose_kernel(const PrefillContext& context) {
  void (*kernel)(AttentionArguments) = nullptr;
  with_16_bit_type(context.precision, [&]<class T>() {
    kernel = context.space.cache.slabs == 1 ? hopper_attention<T, 1> : hopper_attention<T, 2>;
  });
  return kernel;
}

size_t shared_bytes(const Workspace& space) {
  return space.cache.slabs == 1 ? sizeof(AttentionShared<1>) : sizeof(AttentionShared<2>);
}

CUtensorMap map_queries(const void* heads, const Workspace& space, uint64_t rows) {
  const uint64_t head_size = space.head_size;
  return map_lines({heads,
                    {head_size, static_cast<uint64_t>(space.heads), rows},
                    {2 * head_size, uint64_t{2} * space.heads_pitch},
                    {kBlockColumns, 1, kHopperQueryRows}});
}

}  // namespace

void prepare_hopper_attention(const PrefillContext& context) {
  allow_shared_memory(reinterpret_cast<const void*>(choose_kernel(context)),
                      shared_bytes(context.space));
}

void launch_hopper_attention(const PrefillContext& context, const AttentionOp& op,
                             const Pass& pass) {
  const Workspace& space = context.space;
  const AttentionArguments arguments{map_queries(op.input, space, pass.row_count), op, space, pass};
  const int ctas = std::min(pass.tile_count * space.heads, context.multiprocessors);
  launch_early(context, choose_kernel(context), {ctas, kPipelineThreads, shared_bytes(space)},
               arguments);
}

}  // namespace warpfuse::cuda
