#include "cuda/runtime/prefill.h"

#include <algorithm>

#include "cuda/attention/attention.h"
#include "cuda/common/handles.h"
#include "cuda/common/trace.h"
#include "cuda/gemm/gemm.h"
#include "cuda/recurrence/recurrence.h"
#include "cuda/runtime/probe.h"

namespace warpfuse::cuda {
namespace {

// Only in BF16, since a residual that is not yet normed could overflow FP16.
bool splits_norm(const PassContext& context, const PassOp& writer, const PassOp& reader) {
  if (!context.sm90 || context.dtype != DType::kBF16) return false;
  if (writer.kind != OpKind::kLinear || reader.kind != OpKind::kLinear) return false;
  // All normed inputs share one buffer, so this writer's epilogue would overwrite its own operand
  if (writer.linear.has_norm()) return false;
  if (writer.linear.epilogue != Epilogue::kAddResidual ||
      writer.linear.output != reader.linear.input)
    return false;
  const NormWeights& norm = reader.linear.norm;
  return reader.linear.has_norm() && !norm.centred && norm.bias == nullptr && !reader.quantized;
}

void run_linear(const PassContext& context, std::span<const PassOp> ops, size_t index,
                const Pass& pass) {
  const PassOp& op = ops[index];
  SplitNorm norm{.squares = context.squares,
                 .finishes = index > 0 && splits_norm(context, ops[index - 1], op)};
  if (index + 1 < ops.size() && splits_norm(context, op, ops[index + 1])) {
    norm.next_gain = ops[index + 1].linear.norm.gain;
    norm.normed = ops[index + 1].linear.normed;
  }

  if (op.quantized) {
    launch_sm90_quantize(context, op, pass);
  } else if (op.linear.has_norm() && !op.linear.is_normed && !norm.finishes) {
    launch_norm(context, op.linear, pass);
  }
  if (context.sm90) return launch_sm90_gemm(context, op, pass, norm);
  (context.dtype == DType::kF32 ? launch_fp32_gemm : launch_sm80_gemm)(context, op.linear, pass);
}

// The output's buffer may hold another value's bytes in the padding of its rows.
template <class AnyOp>
void clear_padding(const PassContext& context, const AnyOp& op, int width, const Pass& pass) {
  const size_t used = size_of(context.dtype) * width;
  const size_t pitch = size_of(context.dtype) * op.output_pitch;
  if (used == pitch) return;
  check(cudaMemset2DAsync(static_cast<std::byte*>(op.output) + used, pitch, 0, pitch - used,
                          pass.row_count, context.stream),
        "launching the prefill kernels");
}

void launch_attention(const PassContext& context, AttentionOp op, const Pass& pass) {
  if (context.dtype == DType::kF32) return launch_fp32_attention(context, op, pass);
  if (op.layout.fp8) {
    launch_dequantize_cache(context, op, pass);
    op.cache = context.dequantized_cache;
    op.layout.page_pitch /= size_of(context.dtype);
  }
  if (context.sm90_attention) return launch_sm90_attention(context, op, pass);
  launch_sm80_attention(context, op, pass);
}

void run_attention(const PassContext& context, const AttentionOp& op, const Pass& pass) {
  clear_padding(context, op, op.heads * op.head_size, pass);
  launch_attention(context, op, pass);
  if (op.first_gate > 0) launch_output_gates(context, op, pass);
}

void run_experts(const PassContext& context, const ExpertsOp& op, const Pass& pass) {
  (context.dtype == DType::kF32 ? launch_fp32_experts : launch_grouped_gemm)(context, op, pass);
  if (!op.gated) launch_sum_of_experts(context, op, pass);
}

void run_recurrence(const PassContext& context, const RecurrenceOp& op, const Pass& pass) {
  if (context.dtype == DType::kF32) return launch_recurrent_delta_rule(context, op, pass);
  clear_padding(context, op, op.shape.outputs(), pass);
  launch_chunked_delta_rule(context, op, pass);
}

}  // namespace

void prepare_prefill(PassContext& context, std::span<const PassOp> ops) {
  prepare_row_kernels(context);
  prepare_recurrent_delta_rule(context);

  if (context.dtype == DType::kF32) return;
  context.sm90 = has_sm90_kernels(context.stream);
  context.sm75 = has_sm75_kernels();
  if (context.sm90) prepare_sm90_gemm(context);
  prepare_sm90_quantize(context);
  prepare_dequantize_cache(context);

  // TMA needs each head aligned to 16 bytes, and all layers share a pass's query tiles.
  context.sm90_attention =
      context.sm90 && std::ranges::all_of(ops, [](const Op& op) {
        return op.kind != OpKind::kAttention || op.attention.head_size % 8 == 0;
      });
  const auto prepare = context.sm90_attention ? prepare_sm90_attention : prepare_sm80_attention;
  for (const Op& op : ops) {
    if (op.kind == OpKind::kLinear && !context.sm90) prepare_sm80_gemm(context, op.linear.matrix);
    if (op.kind == OpKind::kAttention) prepare(context, op.attention);
    if (op.kind == OpKind::kRecurrence) prepare_chunked_delta_rule(context);
    if (op.kind == OpKind::kRoute) prepare_routing(context);
    if (op.kind == OpKind::kExperts) prepare_grouped_gemm(context, op.experts);
  }
}

void run_prefill(const PassContext& context, std::span<const PassOp> ops, const Pass& pass) {
  for (size_t index = 0; index < ops.size(); ++index) {
    const TraceRange range(ops[index].name);
    visit_op(ops[index],
             Overloaded{RowOpLauncher{context, pass},
                        [&](const LinearOp&) { run_linear(context, ops, index, pass); },
                        [&](const RecurrenceOp& op) { run_recurrence(context, op, pass); },
                        [&](const ExpertsOp& op) { run_experts(context, op, pass); },
                        [&](const AttentionOp& op) {
                          run_attention(context, op, ops[index].rows_of(pass));
                        }});
  }
  check(cudaGetLastError(), "launching the prefill kernels");
}

void run_layers(const PassContext& context, std::span<const PassOp> ops, const RowDrop& drop,
                Pass pass, std::span<Row> wanted) {
  if (wanted.empty()) return run_prefill(context, ops.first(drop.all_from), pass);

  run_prefill(context, ops.first(drop.some_from), pass);
  if (const int count = static_cast<int>(wanted.size());
      count <= kDecodeRows && count < pass.row_count) {
    for (const RowBuffer& buffer : drop.live) launch_keep_rows(context, buffer, wanted);
    for (int row = 0; row < count; ++row) wanted[row].residual = row;
    pass.row_count = count;
  }
  run_prefill(context, ops.subspan(drop.some_from), pass);
}

}  // namespace warpfuse::cuda
