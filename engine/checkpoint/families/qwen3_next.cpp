// Qwen3-Next: Qwen3.5 with experts, whose linear attention stores its inputs key head by key head.
#include "checkpoint/families/mixture.h"
#include "checkpoint/families/qwen3_5.h"
#include "checkpoint/row_order.h"

namespace warpfuse {
namespace {

constexpr std::string_view kQwen3NextDefaults = R"({
  "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
  "num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10,
  "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})";

// A key head has its query, its key, its values and their z; and apart from those, b and then a.
LinearAttention read_grouped_delta_inputs(const Module& module, DeltaShape shape, int width) {
  const auto read_by_part = [&](std::string_view name, int outputs, const std::vector<int>& sizes) {
    const Matrix stored = module[name].linear(width, outputs).weight;
    return stored.gather_rows(order_by_part(shape.key_heads, sizes));
  };
  const int values = shape.group() * shape.value_size;
  const Matrix qkvz = read_by_part("in_proj_qkvz", shape.channels() + shape.outputs(),
                                   {shape.key_size, shape.key_size, values, values});
  const Matrix ba =
      read_by_part("in_proj_ba", 2 * shape.value_heads, {shape.group(), shape.group()});
  return {.channels = {qkvz.slice_rows(0, shape.channels())},
          .z = {qkvz.slice_rows(shape.channels(), shape.outputs())},
          .b = {ba.slice_rows(0, shape.value_heads)},
          .a = {ba.slice_rows(shape.value_heads, shape.value_heads)}};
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
