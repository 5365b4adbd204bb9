// Qwen3-Next: Qwen3.5 with experts, whose linear attention stores its inputs key head by key head.
#include <initializer_list>
#include <utility>

#include "checkpoint/families/mixture.h"
#include "checkpoint/families/qwen3_5.h"

namespace warpfuse {
namespace {

constexpr std::string_view kQwen3NextDefaults = R"({
  "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
  "num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10,
  "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})";

// Some of the rows that each key head has.
struct RowsOfHead {
  int first;
  int count;
};

// Gives the first of `parts` for every head, then the next.
Projection gather_from_heads(const Matrix& matrix, int heads,
                             std::initializer_list<RowsOfHead> parts) {
  const int stride = matrix.rows() / heads;
  std::vector<int32_t> rows;
  for (const auto& [first, count] : parts) {
    for (int head = 0; head < heads; ++head) {
      for (int row = first; row < first + count; ++row) rows.push_back(head * stride + row);
    }
  }
  return {matrix.gather_rows(std::move(rows))};
}

// A key head has its query, its key, its values and their z; and apart from those, b and then a.
LinearAttention read_grouped_delta_inputs(const Module& module, DeltaShape shape, int width) {
  const Matrix qkvz =
      module["in_proj_qkvz"].linear(width, shape.channels() + shape.outputs()).weight;
  const Matrix ba = module["in_proj_ba"].linear(width, 2 * shape.value_heads).weight;
  const int heads = shape.key_heads;
  const int key = shape.key_size;
  const int group = shape.group();
  const int values = group * shape.value_size;
  return {.channels = gather_from_heads(qkvz, heads, {{0, key}, {key, key}, {2 * key, values}}),
          .z = gather_from_heads(qkvz, heads, {{2 * key + values, values}}),
          .b = gather_from_heads(ba, heads, {{0, group}}),
          .a = gather_from_heads(ba, heads, {{group, group}})};
}

}  // namespace

ModelSpec read_qwen3_next(const ModelConfig& config, const Module& root) {
  return read_qwen3_5_variant(config.with_defaults(kQwen3NextDefaults), root,
                              add_qwen_mixture_and_shared_expert, read_grouped_delta_inputs);
}

DrafterSpec read_qwen3_next_mtp(const ModelConfig& config, const Module& mtp) {
  return read_qwen3_5_variant_mtp(config.with_defaults(kQwen3NextDefaults), mtp,
                                  add_qwen_mixture_and_shared_expert);
}

}  // namespace warpfuse
