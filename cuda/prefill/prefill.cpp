#include "cuda/prefill/prefill.h"

#include "cuda/handles.h"
#include "cuda/pass/kernels.h"
#include "cuda/trace.h"

namespace warpfuse::cuda {

namespace {

// A residual that is not yet normed could overflow FP16.
bool splits_norm(const PrefillContext& context, const PrefillOp& writer, const PrefillOp& reader) {
  if (!context.hopper || context.precision != DType::kBF16) return false;
  if (writer.kind != OpKind::kLinear || reader.kind != OpKind::kLinear) return false;
  const NormWeights& norm = reader.linear.norm;
  return reader.linear.has_norm() && !norm.centred && norm.bias == nullptr && !reader.quantized;
}

void run_linear(const PrefillContext& context, std::span<const PrefillOp> ops, size_t index,
                const Pass& pass) {
  const PrefillOp& op = ops[index];
  SplitNorm norm{.squares = context.squares,
                 .finishes = index > 0 && splits_norm(context, ops[index - 1], op)};
  if (index + 1 < ops.size() && splits_norm(context, op, ops[index + 1]))
    norm.next_gain = ops[index + 1].linear.norm.gain;

  if (op.quantized) {
    launch_quantize(context, op, pass);
  } else if (op.linear.has_norm() && !norm.finishes) {
    launch_norm(context, op.linear, pass);
  }
  if (context.hopper) return launch_hopper_gemm(context, op, norm, pass);
  (context.precision == DType::kF32 ? launch_fp32_linear : launch_gemm)(context, op.linear, pass);
}

void run_attention(const PrefillContext& context, AttentionOp op, const Pass& pass) {
  if (context.precision == DType::kF32) return launch_fp32_attention(context, op, pass);
  if (context.space.cache.fp8) {
    launch_widen_cache(context, op, pass);
    op.cache = context.widened_cache;
  }
  if (context.attends_with_wgmma()) return launch_hopper_attention(context, op, pass);
  launch_flash_attention(context, op, pass);
}

}  // namespace

void prepare_prefill(PrefillContext& context) {
  if (context.precision == DType::kF32) return;
  context.hopper = has_hopper_kernels(context.stream);
  (context.hopper ? prepare_hopper_gemm : prepare_gemm)(context);
  (context.attends_with_wgmma() ? prepare_hopper_attention : prepare_flash_attention)(context);
}

void run_prefill(const PrefillContext& context, std::span<const PrefillOp> ops, const Pass& pass) {
  for (size_t index = 0; index < ops.size(); ++index) {
    const Op& op = ops[index];
    const TraceRange range(op);
    switch (op.kind) {
      case OpKind::kEmbed:
        launch_embed(context, op.embed, pass);
        break;
      case OpKind::kGather:
        launch_gather(context, op.gather, pass);
        break;
      case OpKind::kLinear:
        run_linear(context, ops, index, pass);
        break;
      case OpKind::kNormHeads:
        launch_norm_heads(context, op.norm_heads, pass);
        break;
      case OpKind::kAttention:
        run_attention(context, op.attention, pass);
        break;
    }
  }
  check(cudaGetLastError(), "launching the prefill kernels");
}

void run_layers(const PrefillContext& context, std::span<const PrefillOp> ops, Pass pass,
                std::span<Row> wanted) {
  size_t last = ops.size() - 1;
  while (ops[last].kind != OpKind::kAttention) --last;
  if (wanted.empty()) return run_prefill(context, ops.first(last), pass);

  run_prefill(context, ops.first(last + 1), pass);
  if (const int count = static_cast<int>(wanted.size());
      count <= kPassRows && count < pass.row_count) {
    launch_keep_rows(context, ops[last].attention, ops.back().linear.residual, wanted);
    for (int row = 0; row < count; ++row) wanted[row].residual = row;
    pass.row_count = count;
  }
  run_prefill(context, ops.subspan(last + 1), pass);
}

}  // namespace warpfuse::cuda
