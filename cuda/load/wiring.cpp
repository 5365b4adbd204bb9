#include "cuda/load/wiring.h"

#include <map>

namespace warpfuse::cuda {
namespace {

Buffer input_kind(Input input) {
  if (input == Input::kResidual) return Buffer::kResidual;
  return input == Input::kAttention ? Buffer::kAttended : Buffer::kHidden;
}

Buffer gathered_kind(Input input) {
  if (input == Input::kResidual) return Buffer::kGatheredResidual;
  return input == Input::kAttention ? Buffer::kGatheredAttended : Buffer::kGatheredHidden;
}

Buffer output_kind(const LinearOp& op, bool is_head) {
  if (op.finish == Finish::kStore) return is_head ? Buffer::kLogits : Buffer::kRawHeads;
  if (op.finish == Finish::kAddToResidual) return Buffer::kResidual;
  return op.finish == Finish::kAppendHeads ? Buffer::kHeads : Buffer::kHidden;
}

}  // namespace

void wire(std::span<Op> ops, const Workspace& space, DType precision, const BufferSource& source) {
  const size_t element = size_of(precision);
  std::map<Buffer, void*> latest;
  const auto next = [&](Buffer kind, size_t bytes_per_row) {
    return latest[kind] = source(kind, bytes_per_row);
  };

  void* gathered = nullptr;  // for the next Linear
  for (Op& op : ops) {
    switch (op.kind) {
      case OpKind::kEmbed:
        op.embed.output =
            static_cast<float*>(next(Buffer::kResidual, space.hidden_pitch * sizeof(float)));
        break;
      case OpKind::kGather:
        gathered = next(gathered_kind(op.gather.source), op.gather.words * sizeof(uint32_t));
        op.gather.input = static_cast<const uint32_t*>(latest[input_kind(op.gather.source)]);
        op.gather.output = static_cast<uint32_t*>(gathered);
        break;
      case OpKind::kLinear: {
        LinearOp& linear = op.linear;
        const size_t pair_bytes = bytes_per_pair(linear.finish, static_cast<int>(element));
        linear.input = gathered != nullptr ? gathered : latest[input_kind(linear.source)];
        gathered = nullptr;
        linear.residual = static_cast<float*>(latest[Buffer::kResidual]);
        linear.output = next(output_kind(linear, &op == &ops.back()), linear.pairs() * pair_bytes);
        break;
      }
      case OpKind::kNormHeads:
        op.norm_heads.input = static_cast<const float*>(latest[Buffer::kRawHeads]);
        op.norm_heads.output = next(Buffer::kHeads, space.heads_pitch * element);
        break;
      case OpKind::kAttention:
        op.attention.input = latest[Buffer::kHeads];
        op.attention.splits = static_cast<SplitPair*>(source(
            Buffer::kSplits, sizeof(SplitPair) * space.splits_per_row * space.attended_pitch / 2));
        op.attention.output = next(Buffer::kAttended, space.attended_pitch * element);
        break;
    }
  }
}

}  // namespace warpfuse::cuda
