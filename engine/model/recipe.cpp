#include "model/recipe.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <span>

namespace warpfuse {
namespace {

// From this hidden size on, INT4 takes groups of 128.
constexpr int kWideModel = 4096;

template <class AnyPlan, class Visitor>
void for_each_layer_linear(AnyPlan& plan, Visitor visit) {
  for (auto& stage : std::span(plan.stages).first(plan.stages.size() - 2)) {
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

// A norm's gain says how large each of its outputs tends to be. This is relative to the
// median, and at least 1.
std::vector<float> input_sizes(const Norm& norm) {
  constexpr float kLargest = 256;
  std::vector<float> sizes(norm.gain.columns);
  for (int column = 0; column < std::ssize(sizes); ++column) {
    const float gain = std::abs(norm.gain.at(0, column));
    sizes[column] = std::isfinite(gain) ? gain : 0;
  }
  std::vector<float> sorted = sizes;
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
  const float median = sorted[sorted.size() / 2];
  for (float& size : sizes) size = median > 0 ? std::clamp(size / median, 1.0F, kLargest) : 1;
  return sizes;
}

TensorView divided(const TensorView& vector, std::span<const float> divisors, Plan& plan) {
  if (!vector) return vector;
  const auto values = std::make_shared<std::vector<float>>(divisors.size());
  for (int index = 0; index < vector.columns; ++index) {
    (*values)[index] = vector.at(0, index) / divisors[index];
  }
  plan.storage.push_back(values);
  return {DType::kF32, reinterpret_cast<const std::byte*>(values->data()), 1, vector.columns,
          vector.columns};
}

// A few of the head's inputs are huge, by about the square of their gain. Their columns are scaled
// up, which buys them a finer grid, and the grid is then fitted to them.
void quantize_head(Plan& plan) {
  constexpr WeightFormat kFormat{Codes::kInt8, 64};
  auto& head = std::get<Linear>(plan.stages[plan.stages.size() - 2]);
  if (!head.encoding.format.quantized()) {
    head.encoding = {kFormat};
    for (const float size : input_sizes(head.prologue)) {
      head.encoding.column_scales.push_back(std::sqrt(size));
      head.encoding.importance.push_back(size * size * size);
    }
    head.prologue.gain = divided(head.prologue.gain, head.encoding.column_scales, plan);
    head.prologue.bias = divided(head.prologue.bias, head.encoding.column_scales, plan);
  }
  std::get<Embed>(plan.stages.front()).encoding = plan.tied() ? head.encoding : Encoding{kFormat};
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
  const bool keeps_layers = !recipe.codes || recipe.codes == stored_layer_format(plan).codes;
  for_each_layer_linear(plan, [&](Linear& stage) {
    if (keeps_layers) {
      stage.encoding = stored_encoding(stage);
      return;
    }
    const int usual = default_group_size(*recipe.codes, plan.dimensions.hidden_size);
    stage.encoding = {.format = {*recipe.codes, recipe.group_size.value_or(usual)}};
  });

  // The head runs alone after a prompt, with no step ahead of it that could gather its inputs.
  auto& head = std::get<Linear>(plan.stages[plan.stages.size() - 2]);
  if (head.parts.front().weight.input_order().empty()) head.encoding = stored_encoding(head);
  if (recipe.codes) quantize_head(plan);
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
