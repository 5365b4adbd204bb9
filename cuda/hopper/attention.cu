// The wgmma flash attention's kernel and its launch.
#include <algorithm>

#include "cuda/hopper/attention.cuh"
#include "cuda/hopper/tensor_map.h"
#include "cuda/pass/kernels.h"

namespace warpfuse::cuda {
namespace {

template <class T, int kSlabs, class Heads>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    hopper_attention(const __grid_constant__ Heads heads) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<AttentionShared<kSlabs>*>(memory);
  if (threadIdx.x == 0) shared.queries.set_up(), shared.keys.set_up(), shared.values.set_up();
  __syncthreads();
  wait_for_earlier_kernels();
  HopperAttention<T, kSlabs, Heads> attention(heads, shared);
  run_roles([&] { attention.produce(); }, [&] { attention.consume(); });
#endif
}

size_t shared_bytes(int head_size) {
  return head_size <= kBlockColumns ? sizeof(AttentionShared<1>) : sizeof(AttentionShared<2>);
}

template <class Heads>
auto prepared_kernel(DType precision, int head_size) {
  void (*kernel)(Heads) = nullptr;
  with_16_bit_type(precision, [&]<class T>() {
    kernel =
        head_size <= kBlockColumns ? hopper_attention<T, 1, Heads> : hopper_attention<T, 2, Heads>;
  });
  allow_shared_memory(reinterpret_cast<const void*>(kernel), shared_bytes(head_size));
  return kernel;
}

template <class Heads>
void launch(const LaunchContext& context, DType precision, const Heads& heads) {
  const int ctas = std::min(heads.pieces(kHopperQueryRows), context.multiprocessors);
  launch_early(context, prepared_kernel<Heads>(precision, heads.size()),
               {ctas, kPipelineThreads, shared_bytes(heads.size())}, heads);
}

CUtensorMap map_queries(const void* heads, const Workspace& space, uint64_t rows) {
  const uint64_t head_size = space.head_size;
  return map_lines({heads,
                    {head_size, static_cast<uint64_t>(space.heads), rows},
                    {2 * head_size, uint64_t{2} * space.heads_pitch},
                    {kBlockColumns, 1, kHopperQueryRows}});
}

CUtensorMap map_heads(const StridedAttention& call, const HeadLines& lines, uint64_t heads,
                      uint64_t tokens) {
  const auto bytes = [](int64_t stride) { return std::max<uint64_t>(2 * stride, 16); };
  return map_lines(
      {lines.data,
       {static_cast<uint64_t>(call.head_size), tokens, heads, static_cast<uint64_t>(call.batch)},
       {bytes(lines.token_stride), bytes(lines.head_stride), bytes(lines.batch_stride)},
       {kBlockColumns, kPageTokens, 1, 1}});
}

}  // namespace

void prepare_hopper_attention(const PrefillContext& context) {
  prepared_kernel<PagedCopies>(context.precision, context.space.head_size);
}

void launch_hopper_attention(const PrefillContext& context, const AttentionOp& op,
                             const Pass& pass) {
  launch(
      context, context.precision,
      PagedCopies{{op, context.space, pass}, map_queries(op.input, context.space, pass.row_count)});
}

void launch_hopper_attention(const LaunchContext& context, const StridedAttention& call) {
  launch(context, call.precision,
         StridedCopies{{call},
                       map_heads(call, call.queries, call.heads, call.query_tokens),
                       map_heads(call, call.keys, call.kv_heads, call.key_tokens),
                       map_heads(call, call.values, call.kv_heads, call.key_tokens)});
}

}  // namespace warpfuse::cuda
