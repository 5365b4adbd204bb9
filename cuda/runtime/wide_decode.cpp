#include "cuda/runtime/wide_decode.h"

#include <utility>

#include "cuda/common/handles.h"
#include "cuda/common/trace.h"
#include "cuda/decode/wide.h"
#include "cuda/recurrence/recurrence.h"
#include "cuda/runtime/row_kernels.h"

namespace warpfuse::cuda {
namespace {

// A launch costs microseconds however little it does, so the kernel that ends an op may also run
// the next op, or its norm.
class WideLauncher {
 public:
  WideLauncher(const PassContext& context, std::span<const PassOp> ops, const Pass& pass)
      : context_(context), pass_(pass), left_(ops) {}

  void run() {
    while (!left_.empty()) {
      const PassOp& op = take();
      const TraceRange range(op.name);
      visit_op(op,
               Overloaded{RowOpLauncher{context_, pass_}, [&](const LinearOp& each) { run(each); },
                          [&](const ExpertsOp& each) { run(each); },
                          [&](const RecurrenceOp& each) {
                            launch_recurrent_delta_rule(context_, each, pass_);
                          },
                          [&](const AttentionOp& each) {
                            launch_wide_attention(context_, each, op.rows_of(pass_));
                          }});
    }
  }

 private:
  const PassOp& take() { return std::exchange(left_, left_.subspan(1)).front(); }
  bool next_is(OpKind kind) const { return !left_.empty() && left_.front().kind == kind; }

  // Whether the next op is a Linear that norms this residual. The caller then runs that norm.
  bool takes_next_norm(const void* residual) {
    return is_normed_ = next_is(OpKind::kLinear) && left_.front().linear.has_norm() &&
                        left_.front().linear.input == residual;
  }

  void run(const LinearOp& op) {
    if (!std::exchange(is_normed_, false) && op.has_norm() && !op.is_normed)
      launch_norm(context_, op, pass_);
    if (needs_no_reduction(op)) return launch_wide_linear(context_, op, pass_);

    LinearOp product = op;
    product.bias = nullptr;
    product.epilogue = Epilogue::kStore;
    product.output = context_.partial_sums;
    launch_wide_linear(context_, product, pass_);

    const PartialSums partials{context_.partial_sums, op.bias, k_splits(op.matrix), pass_.row_count,
                               op.pairs()};
    if (next_is(OpKind::kRoute)) return launch_route(context_, take().route, partials);
    if (next_is(OpKind::kNormHeads))
      return launch_split_k_reduction(context_, partials, take().norm_heads, pass_);
    if (op.epilogue == Epilogue::kAddResidual && takes_next_norm(op.output))
      return launch_split_k_reduction(context_, partials, op, left_.front().linear);
    launch_split_k_reduction(context_, partials, op, pass_);
  }

  void run(const ExpertsOp& op) {
    launch_batch_experts(context_, op, pass_);
    if (op.gated) return;
    if (takes_next_norm(op.output))
      return launch_sum_of_experts(context_, op, left_.front().linear, pass_);
    launch_sum_of_experts(context_, op, pass_);
  }

  const PassContext& context_;
  const Pass& pass_;
  std::span<const PassOp> left_;
  bool is_normed_ = false;  // the next op's input
};

}  // namespace

void prepare_wide_decode(const PassContext& context, std::span<const Op> ops) {
  if (context.sm90) prepare_wide_linear(context);
  for (const Op& op : ops) {
    if (op.kind == OpKind::kExperts) prepare_batch_experts(context);
    if (!context.sm90) continue;
    if (op.kind == OpKind::kLinear) prepare_split_k_reductions(context, op.linear);
    if (op.kind == OpKind::kNormHeads) prepare_split_k_reduction(context, op.norm_heads);
    if (op.kind == OpKind::kAttention) prepare_wide_attention(context, op.attention);
  }
}

void run_wide_decode(const PassContext& context, std::span<const PassOp> ops, const Pass& pass) {
  WideLauncher(context, ops, pass).run();
  check(cudaGetLastError(), "launching the decode kernels");
}

}  // namespace warpfuse::cuda
