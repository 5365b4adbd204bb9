#include "cuda/runtime/scratch.h"

#include <algorithm>
#include <functional>

#include "cuda/decode/wide.h"
#include "cuda/gemm/gemm.h"
#include "cuda/recurrence/recurrence.h"
#include "model/token_mask.h"

namespace warpfuse::cuda {
namespace {

constexpr size_t kCacheLine = 128;

// Room for attention's splits, unless one row's whole context takes more. A pass with more gives up
// little by ending early, since reading its cache takes far longer than reading the weights.
constexpr size_t kSplitBytes = size_t{128} << 20;

// With mailboxes each layer has splits of its own: at least so many, and up to a whole context's if
// those of all layers fit in this size.
constexpr int kMailboxSplits = 64;
constexpr size_t kMailboxSplitBytes = size_t{512} << 20;

// Where each value lies, and what an op keeps to itself: attention's splits, or a normed input.
struct Addresses {
  std::vector<void*> values;
  std::vector<void*> own;  // by op
  const int32_t* slot_tokens;
  void* expert_inputs;  // normed. A shared expert runs between their writer and their reader
};

std::vector<Op> bind(const LoweredPlan& plan, const Addresses& addresses) {
  std::vector<Op> ops(plan.ops.begin(), plan.ops.end());

  for (size_t index = 0; index < ops.size(); ++index) {
    const Access& access = plan.dataflow.steps[index];
    const auto input = [&](size_t which) {
      return which < access.inputs.size() ? addresses.values[access.inputs[which]] : nullptr;
    };
    void* const output = access.output ? addresses.values[*access.output] : nullptr;
    visit_op(ops[index],
             Overloaded{[&](EmbedOp& op) {
                          op.slot_tokens = addresses.slot_tokens;
                          op.output = static_cast<float*>(output);
                        },
                        [&](GatherOp& op) {
                          op.input = static_cast<const uint32_t*>(input(0));
                          op.output = static_cast<uint32_t*>(output);
                        },
                        [&](LinearOp& op) {
                          op.input = input(0);
                          op.normed = addresses.own[index];
                          op.aux = static_cast<const float2*>(input(1));
                          op.output = output;
                        },
                        [&](AddNormOp& op) {
                          op.branch = static_cast<const float*>(input(0));
                          op.residual = static_cast<const float*>(input(1));
                          op.output = static_cast<float*>(output);
                          op.normed = addresses.own[index + 1];
                        },
                        [&](NormHeadsOp& op) {
                          op.input = static_cast<const float*>(input(0));
                          op.output = output;
                        },
                        [&](AttentionOp& op) {
                          op.queries = input(0), op.keys.data = input(1), op.values.data = input(2);
                          op.splits = static_cast<SplitPair*>(addresses.own[index]);
                          op.output = output;
                        },
                        [&](RouteOp& op) {
                          op.logits = static_cast<const float*>(input(0));
                          op.input = static_cast<const float*>(input(1));
                          op.normed = addresses.expert_inputs;
                          op.output = static_cast<Choice*>(output);
                        },
                        [&](ExpertsOp& op) {
                          op.input = input(0);
                          op.normed = addresses.expert_inputs;
                          op.routing = static_cast<const Choice*>(input(1));
                          op.residual =
                              static_cast<const float2*>(op.adds_residual ? input(2) : nullptr);
                          op.shared = static_cast<const float2*>(input(op.adds_residual ? 3 : 2));
                          op.output = output;
                        },
                        [&](RecurrenceOp& op) {
                          op.channels.data = input(0), op.z.data = input(1);
                          op.b.data = input(2), op.a.data = input(3);
                          op.output = output;
                        }});
  }
  return ops;
}

class ScratchBuilder {
 public:
  ScratchBuilder(const LoweredPlan& plan, const BackendConfig& config, Arena& arena,
                 const Scratch* model)
      : plan_(plan), config_(config), arena_(arena), model_(model) {}

  Scratch build() && {
    place_decode_scratch();
    place_prefill_scratch();
    place_experts_scratch();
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
    for (const PassOp& op : plan_.ops) most = std::max<size_t>(most, measure(op));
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

  // For passes of so many rows, which have so many splits together unless a window bounds them.
  size_t split_bytes(const Op& op, int rows, int splits) const {
    if (op.kind != OpKind::kAttention || config_.dtype == DType::kF32) return 0;
    if (op.attention.window_splits > 0) splits = rows * op.attention.window_splits;
    return sizeof(SplitPair) * op.attention.output_pitch / 2 * splits;
  }

  static size_t norm_width(const Op& op) {
    return op.kind == OpKind::kLinear && op.linear.norm.size > 0 ? op.linear.matrix.padded_inputs()
                                                                 : 0;
  }

  size_t normed_bytes(const Op& op) const { return size_of(config_.dtype) * norm_width(op); }

  void place_decode_scratch() {
    const int rows = scratch_.logit_rows = std::min(config_.max_rows, kWideRows);
    const int row_splits = ceil_div(config_.max_context, kSplitTokens);
    const auto fitting = [](size_t bytes, size_t each) {
      return static_cast<int>(bytes / std::max<size_t>(each, 1));
    };
    const size_t in_one_layer = largest([&](const Op& op) { return split_bytes(op, 0, 1); });
    scratch_.block_size = static_cast<int>(largest(std::mem_fn(&PassOp::block_size)));
    scratch_.splits = std::clamp(fitting(kSplitBytes, in_one_layer),
                                 std::max(scratch_.block_size, 1) * row_splits, rows * row_splits);
    size_t in_all_layers = 0;
    for (const Op& op : plan_.ops) in_all_layers += split_bytes(op, 0, 1);
    const int affordable = fitting(kMailboxSplitBytes, in_all_layers);
    scratch_.mailbox_splits =
        std::clamp(kMailboxSplits, std::min(row_splits, affordable), kMailboxRows * row_splits);
    if (scratch_.block_size > 0) scratch_.mailbox_splits = 0;  // it never runs with mailboxes
    scratch_.page_tables = plan_.page_tables;
    scratch_.table_entries = plan_.table_entries;
    scratch_.table_pitch = plan_.table_pitch;
    scratch_.state_tables = plan_.state_tables;
    scratch_.arrivals = arena_.allocate<uint64_t>(1, kCacheLine);
    const size_t partial_pairs = largest([](const Op& op) {
      if (op.kind != OpKind::kLinear || needs_no_reduction(op.linear)) return 0;
      return k_splits(op.linear.matrix) * op.linear.pairs();
    });
    scratch_.pass.partial_sums = arena_.allocate<float2>(rows * partial_pairs, kCacheLine);
  }

  void place_prefill_scratch() {
    const int rows = config_.max_rows;
    scratch_.lists = RowLists::place(rows, arena_);
    scratch_.pass.dtype = config_.dtype;
    scratch_.pass.zeros = place_bytes(kPlainBufferBytes);
    scratch_.pass.dequantized_cache = plan_.dequantized_cache;
    scratch_.pass.chunk_scratch = place_bytes(
        rows * largest([](const Op& op) {
          return op.kind == OpKind::kRecurrence ? chunk_scratch_bytes(op.recurrence.shape) : 0;
        }));
    scratch_.pass.squares = arena_.allocate<float>(
        largest(norm_width) / kBlockColumns * SplitNorm::pitch({.row_count = rows}), kCacheLine);
    const size_t code_bytes = largest([](const PassOp& op) {
      return op.quantized.matrix.padded_inputs() * op.quantized.planes();
    });
    if (code_bytes > 0) {
      scratch_.pass.quantized_rows = {
          .codes = arena_.allocate<uint8_t>(rows * code_bytes, kCacheLine),
          .scales = arena_.allocate<float>(round_up(rows, kLargestGemmRows), kCacheLine),
          .outlier_tiles = arena_.allocate<uint64_t>(rows)};
    }
  }

  void place_experts_scratch() {
    const int rows = config_.max_rows;
    const size_t experts =
        largest([](const Op& op) { return op.kind == OpKind::kRoute ? op.route.experts : 0; });
    if (experts == 0) return;
    scratch_.pass.expert_lists = {.counts = arena_.allocate<int>(kMaxExperts, kCacheLine),
                                  .choices = arena_.allocate<int>(experts * rows),
                                  .capacity = rows};
    const size_t pairs = largest([](const Op& op) {
      return op.kind == OpKind::kExperts && !op.experts.gated
                 ? op.experts.chosen.value * op.experts.pairs()
                 : 0;
    });
    scratch_.pass.expert_results = arena_.allocate<float2>(rows * pairs, kCacheLine);
  }

  void place_sampler_scratch() {
    scratch_.vocab_pitch = 2 * plan_.ops.back().linear.pairs();
    if (model_ != nullptr) {
      scratch_.slot_tokens = model_->slot_tokens;
      scratch_.logit_of = plan_.logit_of;
      const size_t rows = plan_.maps_logits ? kDecodeRows : 0;
      scratch_.mapped_logits = arena_.allocate<float>(rows * model_->vocab_pitch, kCacheLine);
      return;
    }
    const size_t per_token = static_cast<size_t>(config_.slots) * scratch_.vocab_pitch;
    scratch_.slot_tokens = arena_.allocate<int32_t>(size_t{kSlotTokens} * config_.slots);
    scratch_.misses = arena_.allocate<int32_t>(size_t{kMaxStepsInFlight} * config_.slots);
    scratch_.draws = arena_.allocate<DrawScratch>(kLaunchDraws, kCacheLine);
    scratch_.masks = arena_.allocate<uint32_t>(per_token / kMaskWordBits);
  }

  Op* place_ops() { return arena_.allocate<Op>(plan_.ops.size(), kCacheLine); }

  // For the kernels without mailboxes, where a barrier or a launch ends each op.
  Addresses place_buffers() {
    const Dataflow& dataflow = plan_.dataflow;
    const BufferPlan buffers =
        plan_buffers(dataflow, [&](Value value) { return row_bytes(value); });

    std::vector<void*> memory;
    const int of_logits = buffers.buffer_of[dataflow.outputs.front()];
    const int head_rows = model_ != nullptr ? kDecodeRows : scratch_.logit_rows;
    for (const BufferPlan::Buffer& buffer : buffers.buffers) {
      const int rows = std::ssize(memory) == of_logits ? head_rows : config_.max_rows;
      memory.push_back(place_bytes(buffer.row_bytes * rows));
    }
    const size_t expert_inputs =
        largest([](const Op& op) { return op.kind == OpKind::kRoute ? op.route.input_pitch : 0; });
    Addresses addresses{
        .slot_tokens = scratch_.slot_tokens,
        .expert_inputs = place_bytes(config_.max_rows * expert_inputs * size_of(config_.dtype))};
    for (const int buffer : buffers.buffer_of)
      addresses.values.push_back(buffer < 0 ? nullptr : memory[buffer]);
    void* splits = place_bytes(largest(
        [&](const Op& op) { return split_bytes(op, scratch_.logit_rows, scratch_.splits); }));
    void* normed =
        place_bytes(config_.max_rows * largest([&](const Op& op) { return normed_bytes(op); }));
    for (const Op& op : plan_.ops)
      addresses.own.push_back(op.kind == OpKind::kAttention ? splits : normed);

    scratch_.program = {bind(plan_, addresses), place_ops()};
    scratch_.pass_ops = plan_.ops;
    auto bound = scratch_.program.ops.begin();
    for (Op& op : scratch_.pass_ops) op = *bound++;
    scratch_.row_drop = plan_row_drop(addresses);
    if (plan_.imported) scratch_.imported = buffer_of(*plan_.imported, addresses);
    if (plan_.exported) scratch_.exported = buffer_of(*plan_.exported, addresses);
    return addresses;
  }

  RowBuffer buffer_of(ValueId value, const Addresses& addresses) const {
    return {addresses.values[value], row_bytes(plan_.dataflow.values[value])};
  }

  RowDrop plan_row_drop(const Addresses& addresses) const {
    RowDrop drop{plan_.drop_rows_from, plan_.drop_rows_from};
    for (size_t index = drop.all_from; index < plan_.ops.size(); ++index) {
      if (plan_.ops[index].kind == OpKind::kAttention) drop.some_from = index + 1;
    }
    for (const ValueId value : plan_.dataflow.live_before(drop.some_from)) {
      if (value != plan_.exported) drop.live.push_back(buffer_of(value, addresses));
    }
    return drop;
  }

  // Each value that ops pass on has a place of its own in each set. A launch empties a whole set,
  // so there are sets of several sizes. A split has one reader, which empties it at once. So all
  // sets use the same splits, and a launch pays only for those that it uses.
  void place_mailboxes(Addresses addresses) {
    for (int rows = 1; rows <= kMailboxRows; rows *= 2) {
      scratch_.mailboxes.push_back({.sets = {{.ops = place_ops()}, {.ops = place_ops()}},
                                    .starts = arena_.allocate<uint64_t>(1, kCacheLine)});
    }
    std::byte* const memory = place_bytes(0);
    const size_t start = arena_.used();
    std::ranges::transform(plan_.ops, addresses.own.begin(), [&](const Op& op) {
      return place_bytes(split_bytes(op, kMailboxRows, scratch_.mailbox_splits));
    });
    for (int rows = 1; Mailboxes& mailboxes : scratch_.mailboxes) {
      for (MailboxSet& set : mailboxes.sets) {
        set.words = place_bytes(0);
        const size_t set_start = arena_.used();
        place_set(rows, addresses);
        mailboxes.set_bytes = arena_.used() - set_start;
        scratch_.mailbox_programs.push_back({bind(plan_, addresses), set.ops});
      }
      rows *= 2;
    }
    scratch_.pass.stream_k_sums = reinterpret_cast<float4*>(place_bytes(kStreamKBytes));
    if (memory != nullptr) scratch_.mailbox_memory = {memory, arena_.used() - start};
  }

  // For one row each CTA runs a norm itself.
  void place_set(int rows, Addresses& addresses) {
    const Dataflow& dataflow = plan_.dataflow;
    for (ValueId value = 0; value < std::ssize(dataflow.values); ++value) {
      if (std::ranges::count(dataflow.outputs, value) > 0 || value == plan_.imported) continue;
      addresses.values[value] = place_bytes(rows * row_bytes(dataflow.values[value]));
    }
    for (size_t index = 0; index < plan_.ops.size() && rows > 1; ++index) {
      if (const size_t bytes = normed_bytes(plan_.ops[index]); bytes > 0)
        addresses.own[index] = place_bytes(rows * bytes);
    }
  }

  const LoweredPlan& plan_;
  const BackendConfig& config_;
  Arena& arena_;
  const Scratch* model_;
  Scratch scratch_{};
};

}  // namespace

RowLists RowLists::place(int rows, Arena& arena) {
  return {
      .rows = arena.allocate<Row>(rows),
      .head_rows = arena.allocate<Row>(rows),
      .decode_rows = arena.allocate<Row>(rows),
      .block_rows = arena.allocate<Row>(rows),
      .tiles = arena.allocate<QueryTile>(rows),
  };
}

Scratch Scratch::place(const LoweredPlan& plan, const BackendConfig& config, Arena& arena,
                       const Scratch* model) {
  return ScratchBuilder(plan, config, arena, model).build();
}

}  // namespace warpfuse::cuda
