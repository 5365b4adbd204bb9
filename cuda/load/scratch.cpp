#include "cuda/load/scratch.h"

#include <algorithm>
#include <map>

#include "cuda/decode/schedule.h"
#include "cuda/load/lowering.h"
#include "cuda/load/wiring.h"
#include "model/token_mask.h"

namespace warpfuse::cuda {
namespace {

constexpr size_t kCacheLine = 128;

std::byte* place_bytes(Arena& arena, size_t count) {
  return arena.allocate<std::byte>(count, kCacheLine);
}

Workspace place_workspace(const Dimensions& d, const BackendConfig& config, Arena& arena) {
  const int hidden_pitch = round_up(d.hidden_size, kBlockColumns);
  const int pages_per_slot = ceil_div(config.max_context, kPageTokens);
  const int group_items = ceil_div(d.heads / d.kv_heads, kItemHeads);
  return {
      .hidden_size = d.hidden_size,
      .heads = d.heads,
      .head_size = d.head_size,
      .cache = cache_layout(d, config),
      .hidden_pitch = hidden_pitch,
      .heads_pitch = round_up((d.heads + 2 * d.kv_heads) * d.head_size, kBlockColumns),
      .attended_pitch = round_up(d.heads * d.head_size, kBlockColumns),
      .pages_per_slot = pages_per_slot,
      .splits_per_row = ceil_div(config.max_context, kSplitTokens),
      .group_heads = d.heads / d.kv_heads,
      .group_items = Divisor::of(group_items),
      .split_items = Divisor::of(group_items * d.kv_heads),
      .normed = place_bytes(arena, size_of(config.precision) * config.max_rows * hidden_pitch),
      .zeros = place_bytes(arena, kPlainSlotBytes),
      .page_tables = arena.allocate<int32_t>(static_cast<size_t>(config.slots) * pages_per_slot),
      .sampled_tokens = arena.allocate<int32_t>(config.slots),
  };
}

Program place_program(const std::vector<Op>& ops, Arena& arena) {
  return {ops, arena.allocate<Op>(ops.size(), kCacheLine)};
}

QuantizedRows place_quantized_rows(const std::vector<PrefillOp>& ops, int rows, Arena& arena) {
  size_t row_bytes = 0;
  for (const PrefillOp& op : ops) {
    const size_t pitch = op.quantized.matrix.padded_inputs();
    row_bytes = std::max(row_bytes, pitch * op.quantized.code_lines());
  }
  if (row_bytes == 0) return {};
  return {.codes = arena.allocate<uint8_t>(rows * row_bytes, kCacheLine),
          .scales = arena.allocate<float>(round_up(rows, kLargestGemmRows), kCacheLine),
          .outlier_spans = arena.allocate<uint64_t>(rows)};
}

void wire_shared_buffers(Scratch& scratch, const BackendConfig& config, Arena& arena) {
  std::map<Buffer, void*> buffers;
  wire(scratch.program.ops, scratch.space, config.precision, [&](Buffer kind, size_t row_bytes) {
    int rows = config.max_rows;
    if (kind == Buffer::kSplits || kind == Buffer::kLogits) rows = std::min(rows, kPassRows);
    if (kind == Buffer::kSplits && config.precision == DType::kF32) rows = 0;
    if (!buffers.contains(kind)) buffers[kind] = place_bytes(arena, rows * row_bytes);
    return buffers[kind];
  });
  auto wired = scratch.program.ops.begin();
  for (Op& op : scratch.prefill_ops) op = *wired++;
}

// A split has one reader, which empties it at once. So both sets use the same splits, and however
// many there are for the longest context, a launch pays only for those that it uses.
void wire_mailboxes(Scratch& scratch, DType precision, Arena& arena) {
  scratch.solo_programs = {place_program(scratch.program.ops, arena),
                           place_program(scratch.program.ops, arena)};
  scratch.mailboxes.starts = arena.allocate<uint64_t>(1, kCacheLine);
  std::byte* const memory = place_bytes(arena, 0);
  const size_t start = arena.used();

  // A first wiring only places the splits, ahead of the sets.
  std::vector<void*> splits;
  wire(scratch.solo_programs[0].ops, scratch.space, precision, [&](Buffer kind, size_t bytes) {
    return kind == Buffer::kSplits ? splits.emplace_back(place_bytes(arena, bytes)) : nullptr;
  });
  for (int set = 0; set < 2; ++set) {
    Program& program = scratch.solo_programs[set];
    scratch.mailboxes.sets[set] = {program.on_device, place_bytes(arena, 0)};
    const size_t set_start = arena.used();
    auto next_splits = splits.begin();
    wire(program.ops, scratch.space, precision, [&](Buffer kind, size_t bytes) -> void* {
      if (kind == Buffer::kLogits) return scratch.program.ops.back().linear.output;
      return kind == Buffer::kSplits ? *next_splits++ : place_bytes(arena, bytes);
    });
    scratch.mailboxes.set_bytes = arena.used() - set_start;
  }
  if (memory != nullptr) scratch.mailbox_memory = {memory, arena.used() - start};
}

}  // namespace

RowLists RowLists::place(const BackendConfig& config, Arena& arena) {
  return {
      .rows = arena.allocate<Row>(config.max_rows),
      .head_rows = arena.allocate<Row>(config.max_rows),
      .tiles = arena.allocate<QueryTile>(config.max_rows / kQueryTileRows + config.slots),
  };
}

Scratch Scratch::place(const Dimensions& dimensions, const BackendConfig& config,
                       const std::vector<PrefillOp>& ops, Arena& arena) {
  const int vocab_pitch = 2 * ops.back().linear.pairs();
  const size_t per_token = static_cast<size_t>(config.slots) * vocab_pitch;
  const size_t hidden_blocks = ceil_div(dimensions.hidden_size, kBlockColumns);
  Scratch scratch{
      .space = place_workspace(dimensions, config, arena),
      .program = place_program({ops.begin(), ops.end()}, arena),
      .prefill_ops = ops,
      .quantized_rows = place_quantized_rows(ops, config.max_rows, arena),
      .squares = arena.allocate<float>(
          hidden_blocks * SplitNorm::pitch({.row_count = config.max_rows}), kCacheLine),
      .lists = RowLists::place(config, arena),
      .arrivals = arena.allocate<uint64_t>(1, kCacheLine),
      .draws = arena.allocate<DrawScratch>(kPassRows, kCacheLine),
      .vocab_pitch = vocab_pitch,
      .biases = arena.allocate<float>(per_token),
      .uses = arena.allocate<uint32_t>(per_token),
      .masks = arena.allocate<uint32_t>(per_token / kMaskWordBits),
  };
  if (config.fp8_cache)
    scratch.widened_cache = place_bytes(arena, 2 * scratch.space.cache.elements(config.pages));
  wire_shared_buffers(scratch, config, arena);
  if (config.precision != DType::kF32) wire_mailboxes(scratch, config.precision, arena);
  return scratch;
}

}  // namespace warpfuse::cuda
