#include "cuda/runtime/decoder.h"

#include <algorithm>

#include "cuda/common/trace.h"
#include "cuda/decode/shared_layout.h"
#include "cuda/decode/wide.h"
#include "cuda/recurrence/recurrence.h"

namespace warpfuse::cuda {
namespace {

// Those of a row and of all before it.
int splits_through(const Row& row) { return row.first_split + row.position / kSplitTokens + 1; }

int most_fresh_rows(const PassContext& context, std::span<const Op> ops) {
  int most = kWideRows;
  for (const Op& op : ops) {
    if (op.kind == OpKind::kAttention && !context.sm90)
      most = std::min(most, most_fresh_tokens(op.attention.layout));
  }
  return most;
}

bool has_fp8_cache(std::span<const Op> ops) {
  return std::ranges::any_of(
      ops, [](const Op& op) { return op.kind == OpKind::kAttention && op.attention.layout.fp8; });
}

// For several rows these have kernels of their own on every GPU.
bool is_of_experts(const Op& op) {
  return op.kind == OpKind::kRoute || op.kind == OpKind::kExperts;
}

// Whether `reader` is a Linear that norms the residual that `writer` leaves.
bool norms_result(const Op& reader, const LinearOp& writer) {
  return writer.epilogue == Epilogue::kAddResidual && reader.kind == OpKind::kLinear &&
         reader.linear.has_norm() && reader.linear.input == writer.output;
}

void run_wide_linear(const PassContext& context, std::span<const PrefillOp> ops, size_t index,
                     const Pass& pass) {
  const LinearOp& op = ops[index].linear;
  const bool is_normed = op.is_normed || (index > 0 && ops[index - 1].kind == OpKind::kLinear &&
                                          norms_result(ops[index], ops[index - 1].linear));
  if (op.has_norm() && !is_normed) launch_norm(context, op, pass);
  if (needs_no_reduction(op)) return launch_wide_linear(context, op, pass);

  LinearOp product = op;
  product.bias = nullptr;
  product.epilogue = Epilogue::kStore;
  product.output = context.partial_sums;
  launch_wide_linear(context, product, pass);
  if (index + 1 < ops.size() && norms_result(ops[index + 1], op))
    return launch_split_k_reduction(context, op, ops[index + 1].linear, pass);
  launch_split_k_reduction(context, op, pass);
}

void run_wide(const PassContext& context, std::span<const PrefillOp> ops, const Pass& pass) {
  for (size_t index = 0; index < ops.size(); ++index) {
    const TraceRange range(ops[index].name);
    visit_op(ops[index],
             Overloaded{
                 RowOpLauncher{context, pass},
                 [&](const LinearOp&) { run_wide_linear(context, ops, index, pass); },
                 [&](const ExpertsOp& op) { run_experts(context, op, pass, launch_batch_experts); },
                 [&](const RecurrenceOp& op) { launch_recurrent_delta_rule(context, op, pass); },
                 [&](const AttentionOp& op) { launch_wide_attention(context, op, pass); }});
  }
  check(cudaGetLastError(), "launching the decode kernels");
}

}  // namespace

Decoder::Decoder(const Scratch& scratch, const PassContext& context, const CudaOptions& options,
                 SpinLimit spin_limit)
    : scratch_(scratch),
      context_(context),
      launch_per_stage_(options.launch_per_stage),
      head_index_(static_cast<int>(scratch.program.ops.size()) - 1),
      has_experts_(std::ranges::any_of(scratch.program.ops, is_of_experts)),
      most_fresh_(most_fresh_rows(context, scratch.program.ops)),
      kernel_({.dtype = context.dtype,
               .ops = scratch.program.ops,
               .fp8_cache = has_fp8_cache(scratch.program.ops),
               .ctas = options.multiprocessors,
               .shared_bytes = options.shared_bytes,
               .mailboxes = scratch.mailboxes}),
      arguments_{.arrivals = scratch.arrivals, .spin_limit = spin_limit} {
  if (has_experts_) prepare_batch_experts(context);
  if (!context.sm90) return;
  prepare_wide_linear(context);
  for (const Op& op : scratch.program.ops) {
    if (op.kind == OpKind::kLinear) prepare_split_k_reductions(context, op.linear);
    if (op.kind == OpKind::kAttention) prepare_wide_attention(context, op.attention);
  }
}

int Decoder::most_rows() const {
  return std::min(scratch_.logit_rows, context_.sm90 ? kWideRows : kDecodeRows);
}

bool Decoder::add(std::span<Row>& rows, Row row) const {
  const bool continues = !rows.empty() && rows.back().slot == row.slot;
  row.first_fresh = continues ? rows.back().first_fresh : row.position;
  row.residual = static_cast<int>(rows.size());
  row.first_split = rows.empty() ? 0 : splits_through(rows.back());
  if (std::ssize(rows) == most_rows() || splits_through(row) > scratch_.splits ||
      row.position - row.first_fresh == most_fresh_)
    return false;
  rows = {rows.data(), rows.size() + 1};
  rows.back() = row;
  return true;
}

void Decoder::run_model(std::span<const Row> rows, bool with_head) {
  const int op_count = head_index_ + (with_head ? 1 : 0);
  if (launch_per_stage_ || std::ssize(rows) > kernel_.most_mailbox_rows() ||
      splits_through(rows.back()) > scratch_.mailbox_splits) {
    return run_ops(rows, 0, op_count);
  }
  const TraceRange range("model");
  set_rows(rows);
  arguments_.ops = scratch_.program.on_device;
  arguments_.op_count = op_count;
  kernel_.launch_with_mailboxes(arguments_, context_.stream);
}

void Decoder::run_head(std::span<const Row> rows) { run_ops(rows, head_index_, head_index_ + 1); }

void Decoder::set_rows(std::span<const Row> rows) {
  std::ranges::copy(rows, arguments_.rows);
  arguments_.row_count = static_cast<int>(rows.size());
}

void Decoder::run_ops(std::span<const Row> rows, int first_op, int end_op) {
  const auto ops = std::span(scratch_.prefill_ops).first(end_op);
  const Pass pass{scratch_.lists.decode_rows, static_cast<int>(rows.size())};
  if (context_.sm90 || has_experts_)
    send(scratch_.lists.decode_rows, rows.data(), rows.size(), context_.stream);
  if (context_.sm90) return run_wide(context_, ops.subspan(first_op), pass);

  set_rows(rows);
  for (auto next = ops.begin() + first_op; next != ops.end();) {
    const auto first = next++;
    if (is_of_experts(*first)) {
      run_wide(context_, {first, next}, pass);
      continue;
    }
    if (!launch_per_stage_) next = std::find_if(next, ops.end(), is_of_experts);
    arguments_.ops = scratch_.program.on_device + (first - ops.begin());
    arguments_.op_count = static_cast<int>(next - first);
    const TraceRange range(arguments_.op_count == 1 ? first->name : "model");
    kernel_.launch_with_barriers(arguments_, context_.stream);
  }
}

}  // namespace warpfuse::cuda
