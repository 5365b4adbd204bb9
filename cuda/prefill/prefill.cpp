#include "cuda/prefill/prefill.h"

#include "cuda/handles.h"
#include "cuda/prefill/kernels.h"

namespace warpfuse::cuda {

namespace {

auto linear_launch(const PrefillContext& context) {
  if (context.precision == DType::kF32) return launch_fp32_linear;
  return context.hopper ? launch_hopper_gemm : launch_gemm;
}

auto attention_launch(const PrefillContext& context) {
  if (context.precision == DType::kF32) return launch_fp32_attention;
  return context.attends_with_wgmma() ? launch_hopper_attention : launch_flash_attention;
}

}  // namespace

void prepare_prefill(PrefillContext& context) {
  if (context.precision == DType::kF32) return;
  context.hopper = has_hopper_kernels(context.stream);
  (context.hopper ? prepare_hopper_gemm : prepare_gemm)(context);
  (context.attends_with_wgmma() ? prepare_hopper_attention : prepare_flash_attention)(context);
}

void run_prefill(const PrefillContext& context, std::span<const Op> ops, const Pass& pass) {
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
        linear_launch(context)(context, op.linear, pass);
        break;
      case OpKind::kNormHeads:
        launch_norm_heads(context, op.norm_heads, pass);
        break;
      case OpKind::kAttention:
        attention_launch(context)(context, op.attention, pass);
        break;
    }
  }
  check(cudaGetLastError(), "launching the prefill kernels");
}

}  // namespace warpfuse::cuda
