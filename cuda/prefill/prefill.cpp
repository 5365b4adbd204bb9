#include "cuda/prefill/prefill.h"

#include "cuda/handles.h"
#include "cuda/prefill/kernels.h"

namespace warpfuse::cuda {

void prepare_prefill(const PrefillContext& context) {
  if (context.precision == DType::kF32) return;
  prepare_gemm(context);
  prepare_flash_attention(context);
}

void run_prefill(const PrefillContext& context, std::span<const Op> ops, const Pass& pass) {
  const bool fp32 = context.precision == DType::kF32;
  for (const Op& op : ops) {
    switch (op.kind) {
      case OpKind::kEmbed:
        launch_embed(context, op.embed, pass);
        break;
      case OpKind::kGather:
        launch_gather(context, op.gather, pass);
        break;
      case OpKind::kLinear:
        if (op.linear.has_norm()) launch_norm(context, op.linear, pass);
        (fp32 ? launch_fp32_linear : launch_gemm)(context, op.linear, pass);
        break;
      case OpKind::kNormHeads:
        launch_norm_heads(context, op.norm_heads, pass);
        break;
      case OpKind::kAttention:
        (fp32 ? launch_fp32_attention : launch_flash_attention)(context, op.attention, pass);
        break;
    }
  }
  check(cudaGetLastError(), "launching the prefill kernels");
}

}  // namespace warpfuse::cuda
