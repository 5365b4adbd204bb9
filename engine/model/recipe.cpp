#include "model/recipe.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "core/error.h"
#include "quant/quantizer.h"

namespace warpfuse {
namespace {

// From this hidden size on, INT4 takes groups of 128.
constexpr int kWideModel = 4096;

template <class AnyPlan, class Visitor>
void for_each_layer_linear(AnyPlan& plan, Visitor visit) {
  for (auto& stage : plan.layers()) {
    if (auto* linear = std::get_if<Linear>(&stage)) visit(*linear);
  }
}

// Parts that cannot share an encoding are widened.
Encoding stored_encoding(const Linear& stage) {
  const Matrix& first = stage.parts.front().weight;
  for (const Projection& part : stage.parts) {
    if (part.weight.format() != first.format() ||
        !std::ranges::equal(part.weight.input_order(), first.input_order())) {
      return {};
    }
  }
  return {first.format(), {first.input_order().begin(), first.input_order().end()}};
}

int default_group_size(Codes codes, int hidden_size) {
  if (codes == Codes::kInt4) return hidden_size >= kWideModel ? 128 : 64;
  return hidden_size % 128 == 0 ? 128 : 64;
}

void quantize_head_and_embedding(Plan& plan) {
  constexpr WeightFormat kFormat{Codes::kInt8, 64};
  if (!plan.head().encoding.format.quantized()) plan.head().encoding = {kFormat};
  plan.embed().encoding = {kFormat};
}

template <class FormatOf>
WeightFormat commonest_format(const Plan& plan, FormatOf format_of) {
  std::map<std::pair<Codes, int>, int64_t> weights;
  for_each_layer_linear(plan, [&](const Linear& stage) {
    for (const Projection& part : stage.parts) {
      const WeightFormat format = format_of(stage, part);
      if (!format.quantized()) continue;
      weights[{format.codes, format.group_size}] += int64_t{part.weight.rows()} * stage.inputs();
    }
  });
  if (weights.empty()) return {};
  const auto [codes, group_size] =
      std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; })->first;
  return {codes, group_size};
}

}  // namespace

void apply_recipe(const WeightRecipe& recipe, Plan& plan) {
  if (recipe.codes == Codes::kNone) return;
  if (recipe.group_size > kLargestFittedGroup) {
    fail<std::logic_error>("the quantiser takes no groups of ", *recipe.group_size);
  }
  const bool keeps_layers = !recipe.codes || recipe.codes == stored_layer_format(plan).codes;
  for_each_layer_linear(plan, [&](Linear& stage) {
    stage.encoding = stored_encoding(stage);
    if (keeps_layers || stage.encoding.format.codes == recipe.codes) return;
    const int usual = default_group_size(*recipe.codes, plan.dimensions.hidden_size);
    stage.encoding = {.format = {*recipe.codes, recipe.group_size.value_or(usual)}};
  });

  // The head runs alone after a prompt, with no step ahead of it that could gather its inputs.
  Linear& head = plan.head();
  if (head.parts.front().weight.input_order().empty()) head.encoding = stored_encoding(head);
  if (recipe.codes) quantize_head_and_embedding(plan);
}

WeightFormat stored_layer_format(const Plan& plan) {
  return commonest_format(
      plan, [](const Linear&, const Projection& part) { return part.weight.format(); });
}

WeightFormat layer_format(const Plan& plan) {
  return commonest_format(
      plan, [](const Linear& stage, const Projection&) { return stage.encoding.format; });
}

double bits_per_weight(WeightFormat format, int columns, int float_bits) {
  if (!format.quantized()) return float_bits;
  return bits_of(format.codes) + 8.0 * sizeof(GroupScale) * format.groups(columns) / columns;
}

double bits_per_layer_weight(const Plan& plan, int float_bits) {
  double bits = 0;
  double weights = 0;
  for_each_layer_linear(plan, [&](const Linear& stage) {
    const double count = static_cast<double>(stage.outputs()) * stage.inputs();
    bits += count * bits_per_weight(stage.encoding.format, stage.inputs(), float_bits);
    weights += count;
  });
  return bits / weights;
}

}  // namespace warpfuse
