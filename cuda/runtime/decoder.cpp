#include "cuda/runtime/decoder.h"

#include <algorithm>

#include "cuda/common/trace.h"
#include "cuda/decode/shared_layout.h"
#include "cuda/runtime/row_kernels.h"
#include "cuda/runtime/wide_decode.h"

namespace warpfuse::cuda {
namespace {

int most_fresh_rows(const PassContext& context, std::span<const PassOp> ops) {
  int most = kWideRows;
  for (const PassOp& op : ops) {
    if (op.kind == OpKind::kAttention && op.block_size == 0 && !context.sm90)
      most = std::min(most, DecodeLimits::of(context.sm75).fresh_tokens(op.attention.layout));
  }
  return most;
}

// For several rows these have kernels of their own on every GPU.
bool is_of_experts(const Op& op) {
  return op.kind == OpKind::kRoute || op.kind == OpKind::kExperts;
}

}  // namespace

Decoder::Decoder(const Scratch& scratch, const PassContext& context, const CudaOptions& options,
                 SpinLimit spin_limit)
    : scratch_(scratch),
      context_(context),
      launch_per_stage_(options.launch_per_stage),
      head_index_(static_cast<int>(scratch.program.ops.size()) - 1),
      most_fresh_(most_fresh_rows(context, scratch.pass_ops)),
      kernel_({.dtype = context.dtype,
               .ops = scratch.program.ops,
               .sm75 = context.sm75,
               .ctas = options.multiprocessors,
               .shared_bytes = options.shared_bytes,
               .mailboxes = scratch.mailboxes}),
      arguments_{.arrivals = scratch.arrivals, .spin_limit = spin_limit} {
  prepare_wide_decode(context, scratch.program.ops);
}

int Decoder::most_rows() const {
  return std::min(scratch_.logit_rows,
                  context_.sm90 ? kWideRows : DecodeLimits::of(context_.sm75).batch_rows);
}

// Attention's splits for a row and for all rows before it.
int Decoder::splits_through(const Row& row) const {
  const int last = scratch_.block_size > 0 ? as_last_of_block(row).position : row.position;
  return row.first_split + last / kSplitTokens + 1;
}

bool Decoder::add(std::span<Row>& rows, Row row) const {
  const bool continues = !rows.empty() && rows.back().slot == row.slot;
  row.first_fresh = continues ? rows.back().first_fresh : row.position;
  row.residual = static_cast<int>(rows.size());
  row.first_split = rows.empty() ? 0 : splits_through(rows.back());
  const int together = scratch_.block_size > 0 ? row.first_guess - row.position : 1;
  const int splits = row.first_split + together * (splits_through(row) - row.first_split);
  if (std::ssize(rows) + together > most_rows() || splits > scratch_.splits ||
      row.position - row.first_fresh == most_fresh_)
    return false;
  rows = {rows.data(), rows.size() + 1};
  rows.back() = row;
  return true;
}

void Decoder::run_model(std::span<const Row> rows, Row* block_rows, bool with_head) {
  const int op_count = with_head ? head_index_ + 1 : static_cast<int>(scratch_.row_drop.all_from);
  if (op_count == 0) return;
  if (scratch_.block_size > 0) {
    std::ranges::transform(rows, block_rows, as_last_of_block);
    return run_ops(rows, {block_rows, rows.size()}, 0, op_count);
  }
  if (launch_per_stage_ || std::ssize(rows) > kernel_.most_mailbox_rows() ||
      splits_through(rows.back()) > scratch_.mailbox_splits) {
    return run_ops(rows, {}, 0, op_count);
  }
  const TraceRange range("model");
  set_rows(rows);
  arguments_.ops = scratch_.program.on_device;
  arguments_.op_count = op_count;
  kernel_.launch_with_mailboxes(arguments_, context_.stream);
}

void Decoder::run_head(std::span<const Row> rows) {
  run_ops(rows, {}, head_index_, head_index_ + 1);
}

void Decoder::set_rows(std::span<const Row> rows) {
  std::ranges::copy(rows, arguments_.rows);
  arguments_.row_count = static_cast<int>(rows.size());
}

void Decoder::run_ops(std::span<const Row> rows, std::span<const Row> block_rows, int first_op,
                      int end_op) {
  const auto ops = std::span(scratch_.pass_ops).first(end_op);
  const RowLists& lists = scratch_.lists;
  const Pass pass{.rows = lists.decode_rows,
                  .row_count = static_cast<int>(rows.size()),
                  .block_rows = lists.block_rows};
  if (context_.sm90) {
    if (!block_rows.empty()) send_rows(context_, lists.block_rows, block_rows, arguments_.misses);
    send_rows(context_, lists.decode_rows, rows, arguments_.misses);
    return run_wide_decode(context_, ops.subspan(first_op), pass);
  }

  // Block attention runs alone, or the loader would read the block's keys before they are written
  const auto runs_alone = [&](const PassOp& op) {
    return launch_per_stage_ || op.block_size > 0 || is_of_experts(op);
  };
  for (auto next = ops.begin() + first_op; next != ops.end();) {
    const auto first = next++;
    if (is_of_experts(*first)) {
      run_wide_decode(context_, {first, next}, pass);
      continue;
    }
    if (!runs_alone(*first)) next = std::find_if(next, ops.end(), runs_alone);
    set_rows(first->block_size > 0 ? block_rows : rows);
    arguments_.ops = scratch_.program.on_device + (first - ops.begin());
    arguments_.op_count = static_cast<int>(next - first);
    const TraceRange range(arguments_.op_count == 1 ? first->name : "model");
    kernel_.launch_with_barriers(arguments_, context_.stream);
  }
}

}  // namespace warpfuse::cuda
