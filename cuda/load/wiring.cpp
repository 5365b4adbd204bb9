#include "cuda/load/wiring.h"

namespace warpfuse::cuda {
namespace {

Buffer output_kind(const LinearOp& op, bool is_head) {
  if (op.finish == Finish::kStore) return is_head ? Buffer::kLogits : Buffer::kRawHeads;
  if (op.finish == Finish::kAddToResidual) return Buffer::kResidual;
  return op.finish == Finish::kAppendHeads ? Buffer::kHeads : Buffer::kHidden;
}

}  // namespace

void wire(std::span<Op> ops, const Workspace& space, DType precision, const BufferSource& source) {
  const size_t element = size_of(precision);
  void* latest = nullptr;
  float* residual = nullptr;
  const auto next = [&](Buffer kind, size_t bytes_per_row) {
    latest = source(kind, bytes_per_row);
    if (kind == Buffer::kResidual) residual = static_cast<float*>(latest);
    return latest;
  };

  for (Op& op : ops) {
    switch (op.kind) {
      case OpKind::kEmbed:
        op.embed.output =
            static_cast<float*>(next(Buffer::kResidual, space.hidden_pitch * sizeof(float)));
        break;
      case OpKind::kLinear: {
        LinearOp& linear = op.linear;
        const size_t bytes_per_pair = linear.bytes_per_pair(static_cast<int>(element));
        linear.input = latest;
        linear.residual = residual;
        linear.output =
            next(output_kind(linear, &op == &ops.back()), linear.pairs() * bytes_per_pair);
        break;
      }
      case OpKind::kNormHeads:
        op.norm_heads.input = static_cast<const float*>(latest);
        op.norm_heads.output = next(Buffer::kHeads, space.heads_pitch * element);
        break;
      case OpKind::kAttention:
        op.attention.input = latest;
        op.attention.splits = static_cast<SplitPair*>(source(
            Buffer::kSplits, sizeof(SplitPair) * space.splits_per_row * space.attended_pitch / 2));
        op.attention.output = next(Buffer::kAttended, space.attended_pitch * element);
        break;
    }
  }
}

}  // namespace warpfuse::cuda
