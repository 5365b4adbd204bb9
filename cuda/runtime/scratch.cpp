#include "cuda/runtime/scratch.h"

#include <algorithm>

#include "cuda/decode/schedule.h"
#include "cuda/gemm/gemm.h"
#include "model/token_mask.h"

namespace warpfuse::cuda {
namespace {

constexpr size_t kCacheLine = 128;

// Where each value lies, and each attention op's splits.
struct Addresses {
  std::vector<void*> values;
  std::vector<void*> splits;  // by op
};

// Follows the keys and values that the ops store beside those in the cache.
class NewestToken {
 public:
  explicit NewestToken(DType dtype) : element_bytes_(size_of(dtype)) {}

  void note(const CacheTarget& target, const void* heads) {
    const auto find = [&](int head, const void*& place) {
      if (head < 0 || head >= target.heads || heads == nullptr) return;
      place = static_cast<const std::byte*>(heads) + element_bytes_ * head * target.head_size;
    };
    find(target.first_key, keys_);
    find(target.first_key + target.layout.kv_heads, values_);
  }

  void give_to(AttentionOp& op) const { op.keys = keys_, op.values = values_; }

 private:
  size_t element_bytes_;
  const void* keys_ = nullptr;
  const void* values_ = nullptr;
};

std::vector<Op> bind(const LoweredPlan& plan, DType dtype, const Addresses& addresses) {
  std::vector<Op> ops(plan.ops.begin(), plan.ops.end());
  NewestToken newest(dtype);
  for (size_t index = 0; index < ops.size(); ++index) {
    const Access& access = plan.dataflow.steps[index];
    const auto input = [&](size_t which) {
      return which < access.inputs.size() ? addresses.values[access.inputs[which]] : nullptr;
    };
    void* const output = access.output ? addresses.values[*access.output] : nullptr;
    visit_op(ops[index], Overloaded{[&](EmbedOp& op) { op.output = static_cast<float*>(output); },
                                    [&](GatherOp& op) {
                                      op.input = static_cast<const uint32_t*>(input(0));
                                      op.output = static_cast<uint32_t*>(output);
                                    },
                                    [&](LinearOp& op) {
                                      op.input = input(0);
                                      op.aux = static_cast<const float2*>(input(1));
                                      op.output = output;
                                      if (op.epilogue == Epilogue::kAppendToCache)
                                        newest.note(op.target, output);
                                    },
                                    [&](NormHeadsOp& op) {
                                      op.input = static_cast<const float*>(input(0));
                                      op.output = output;
                                      newest.note(op.target, output);
                                    },
                                    [&](AttentionOp& op) {
                                      op.queries = input(0);
                                      op.splits = static_cast<SplitPair*>(addresses.splits[index]);
                                      op.output = output;
                                      newest.give_to(op);
                                    }});
  }
  return ops;
}

class ScratchBuilder {
 public:
  ScratchBuilder(const LoweredPlan& plan, const BackendConfig& config, Arena& arena)
      : plan_(plan), config_(config), arena_(arena) {}

  Scratch build() && {
    place_workspace();
    place_prefill_scratch();
    place_sampler_scratch();
    const Addresses shared = place_buffers();
    if (config_.dtype != DType::kF32) place_mailboxes(shared);
    return std::move(scratch_);
  }

 private:
  std::byte* place_bytes(size_t count) { return arena_.allocate<std::byte>(count, kCacheLine); }

  // The largest `measure(op)`.
  template <class Measure>
  size_t largest(Measure measure) const {
    size_t most = 0;
    for (const PrefillOp& op : plan_.ops) most = std::max<size_t>(most, measure(op));
    return most;
  }

  size_t row_bytes(Value value) const {
    const size_t pitch = round_up(value.width, kBlockColumns);
    switch (value.type) {
      case ValueType::kFloat32:
        return pitch * sizeof(float);
      case ValueType::kOperand:
        return pitch * size_of(config_.dtype);
    }
    __builtin_unreachable();
  }

  // Of one row.
  size_t split_bytes(const Op& op) const {
    if (op.kind != OpKind::kAttention || config_.dtype == DType::kF32) return 0;
    return sizeof(SplitPair) * scratch_.space.splits_per_row * op.attention.output_pitch / 2;
  }

  size_t widest_norm() const {
    return largest([](const Op& op) {
      return op.kind == OpKind::kLinear && op.linear.norm.size > 0
                 ? op.linear.matrix.padded_inputs()
                 : 0;
    });
  }

  void place_workspace() {
    const int pages_per_slot = ceil_div(config_.max_context, kPageTokens);
    scratch_.space = {
        .pages_per_slot = pages_per_slot,
        .splits_per_row = ceil_div(config_.max_context, kSplitTokens),
        .normed = place_bytes(size_of(config_.dtype) * config_.max_rows * widest_norm()),
        .zeros = place_bytes(kPlainBufferBytes),
        .page_tables =
            arena_.allocate<int32_t>(static_cast<size_t>(config_.slots) * pages_per_slot),
        .sampled_tokens = arena_.allocate<int32_t>(config_.slots),
    };
    scratch_.arrivals = arena_.allocate<uint64_t>(1, kCacheLine);
  }

  void place_prefill_scratch() {
    const int rows = config_.max_rows;
    scratch_.lists = RowLists::place(config_, arena_);
    scratch_.squares = arena_.allocate<float>(
        widest_norm() / kBlockColumns * SplitNorm::pitch({.row_count = rows}), kCacheLine);
    const size_t code_bytes = largest([](const PrefillOp& op) {
      return op.quantized.matrix.padded_inputs() * op.quantized.planes();
    });
    if (code_bytes > 0) {
      scratch_.quantized_rows = {
          .codes = arena_.allocate<uint8_t>(rows * code_bytes, kCacheLine),
          .scales = arena_.allocate<float>(round_up(rows, kLargestGemmRows), kCacheLine),
          .outlier_tiles = arena_.allocate<uint64_t>(rows)};
    }
    if (!config_.fp8_cache) return;
    scratch_.dequantized_cache = place_bytes(
        2 * largest([&](const Op& op) {
          return op.kind == OpKind::kAttention ? op.attention.layout.elements(config_.pages) : 0;
        }));
  }

  void place_sampler_scratch() {
    scratch_.vocab_pitch = 2 * plan_.ops.back().linear.pairs();
    const size_t per_token = static_cast<size_t>(config_.slots) * scratch_.vocab_pitch;
    scratch_.draws = arena_.allocate<DrawScratch>(kDecodeRows, kCacheLine);
    scratch_.biases = arena_.allocate<float>(per_token);
    scratch_.uses = arena_.allocate<uint32_t>(per_token);
    scratch_.masks = arena_.allocate<uint32_t>(per_token / kMaskWordBits);
  }

  Op* place_ops() { return arena_.allocate<Op>(plan_.ops.size(), kCacheLine); }

  // For ops that barriers or launches part.
  Addresses place_buffers() {
    const Dataflow& dataflow = plan_.dataflow;
    const BufferPlan buffers =
        plan_buffers(dataflow, [&](Value value) { return row_bytes(value); });
    const size_t decode_rows = std::min(config_.max_rows, kDecodeRows);
    std::vector<void*> memory;
    for (const BufferPlan::Buffer& buffer : buffers.buffers) {
      memory.push_back(
          place_bytes(buffer.row_bytes * (buffer.is_output ? decode_rows : config_.max_rows)));
    }
    Addresses addresses;
    for (const int buffer : buffers.buffer_of) addresses.values.push_back(memory[buffer]);
    addresses.splits.assign(
        plan_.ops.size(),
        place_bytes(decode_rows * largest([&](const Op& op) { return split_bytes(op); })));

    scratch_.program = {bind(plan_, config_.dtype, addresses), place_ops()};
    scratch_.prefill_ops = plan_.ops;
    auto bound = scratch_.program.ops.begin();
    for (Op& op : scratch_.prefill_ops) op = *bound++;
    scratch_.row_drop = plan_row_drop(addresses);
    return addresses;
  }

  RowDrop plan_row_drop(const Addresses& addresses) const {
    RowDrop drop{plan_.drop_rows_from, plan_.drop_rows_from};
    for (size_t index = drop.all_from; index < plan_.ops.size(); ++index) {
      if (plan_.ops[index].kind == OpKind::kAttention) drop.some_from = index + 1;
    }
    for (const ValueId value : plan_.dataflow.live_before(drop.some_from)) {
      drop.live.push_back({addresses.values[value], row_bytes(plan_.dataflow.values[value])});
    }
    return drop;
  }

  // For one row, each value but the outputs has a place of its own in each set. A split has one
  // reader, which empties it at once. So both sets use the same splits, and however many there are
  // for the longest context, a launch pays only for those that it uses.
  void place_mailboxes(Addresses addresses) {
    const Dataflow& dataflow = plan_.dataflow;
    Mailboxes& mailboxes = scratch_.mailboxes;
    mailboxes.starts = arena_.allocate<uint64_t>(1, kCacheLine);
    Op* const programs[] = {place_ops(), place_ops()};

    std::byte* const memory = place_bytes(0);
    const size_t start = arena_.used();
    std::ranges::transform(plan_.ops, addresses.splits.begin(),
                           [&](const Op& op) { return place_bytes(split_bytes(op)); });
    for (int set = 0; set < 2; ++set) {
      mailboxes.sets[set] = {programs[set], place_bytes(0)};
      const size_t set_start = arena_.used();
      for (ValueId value = 0; value < std::ssize(dataflow.values); ++value) {
        if (std::ranges::count(dataflow.outputs, value) > 0) continue;
        addresses.values[value] = place_bytes(row_bytes(dataflow.values[value]));
      }
      mailboxes.set_bytes = arena_.used() - set_start;
      scratch_.one_row_programs.push_back({bind(plan_, config_.dtype, addresses), programs[set]});
    }
    if (memory != nullptr) scratch_.mailbox_memory = {memory, arena_.used() - start};
  }

  const LoweredPlan& plan_;
  const BackendConfig& config_;
  Arena& arena_;
  Scratch scratch_{};
};

}  // namespace

RowLists RowLists::place(const BackendConfig& config, Arena& arena) {
  return {
      .rows = arena.allocate<Row>(config.max_rows),
      .head_rows = arena.allocate<Row>(config.max_rows),
      .tiles = arena.allocate<QueryTile>(config.max_rows / kQueryTileRows + config.slots),
  };
}

Scratch Scratch::place(const LoweredPlan& plan, const BackendConfig& config, Arena& arena) {
  return ScratchBuilder(plan, config, arena).build();
}

}  // namespace warpfuse::cuda
