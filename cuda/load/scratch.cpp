#include "cuda/load/scratch.h"

#include <algorithm>

#include "cuda/decode/schedule.h"
#include "cuda/load/lowering.h"

namespace warpfuse::cuda {
namespace {

constexpr size_t kCacheLine = 128;

Workspace place_workspace(const Dimensions& d, const BackendConfig& config, Arena& arena) {
  Workspace space{
      .vocab_size = d.vocab_size,
      .hidden_size = d.hidden_size,
      .heads = d.heads,
      .head_size = d.head_size,
      .cache = cache_layout(d),
      .hidden_pitch = round_up(d.hidden_size, kBlockColumns),
      .attended_pitch = round_up(d.heads * d.head_size, kBlockColumns),
      .mlp_pitch = round_up(d.mlp_size, kBlockColumns),
      .logits_pitch = round_up(d.vocab_size, kBlockColumns),
      .pages_per_slot = ceil_div(config.max_context, kPageTokens),
      .splits_per_head = ceil_div(config.max_context, kSplitTokens),
  };
  const size_t rows = config.max_rows;
  const size_t pass_rows = std::min(config.max_rows, kPassRows);
  const size_t splits = pass_rows * d.heads * space.splits_per_head;
  const auto elements_per_row = [&](size_t count) {
    return arena.allocate<std::byte>(rows * count * size_of(config.precision), kCacheLine);
  };
  const size_t padded_head = space.cache.padded_head_size();
  space.residual = arena.allocate<float>(rows * space.hidden_pitch, kCacheLine);
  space.normed = elements_per_row(space.hidden_pitch);
  space.raw_heads = arena.allocate<float2>(rows * space.all_heads() * d.head_size / 2, kCacheLine);
  space.queries = elements_per_row(d.heads * padded_head);
  space.splits = arena.allocate<float>(splits * padded_head, kCacheLine);
  space.split_sums = arena.allocate<float2>(splits, kCacheLine);
  space.attended = elements_per_row(space.attended_pitch);
  space.hidden = elements_per_row(space.mlp_pitch);
  space.logits = arena.allocate<float>(pass_rows * space.logits_pitch, kCacheLine);
  space.page_tables = arena.allocate<int32_t>(static_cast<size_t>(config.slots) * space.pages_per_slot);
  space.sampled_tokens = arena.allocate<int32_t>(config.slots);
  return space;
}

}  // namespace

RowLists RowLists::place(const BackendConfig& config, Arena& arena) {
  return {
      .rows = arena.allocate<Row>(config.max_rows),
      .head_rows = arena.allocate<Row>(config.max_rows),
      .tiles = arena.allocate<QueryTile>(config.max_rows / kQueryTileRows + config.slots),
  };
}

Scratch Scratch::place(const Dimensions& dimensions, const BackendConfig& config, size_t op_count,
                       Arena& arena) {
  const Workspace space = place_workspace(dimensions, config, arena);
  const size_t per_token = static_cast<size_t>(config.slots) * space.logits_pitch;
  return {
      .space = space,
      .lists = RowLists::place(config, arena),
      .ops = arena.allocate<Op>(op_count, kCacheLine),
      .arrivals = arena.allocate<uint64_t>(1, kCacheLine),
      .draws = arena.allocate<DrawScratch>(kPassRows, kCacheLine),
      .biases = arena.allocate<float>(per_token),
      .uses = arena.allocate<uint32_t>(per_token),
  };
}

}  // namespace warpfuse::cuda
