#include "model/recipe.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <tuple>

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
  WeightFormat format = first.format();
  for (const Projection& part : stage.parts) {
    if (!part.weight.format().per_channel) format.per_channel = false;
    if (!format.includes(part.weight.format()) ||
        !std::ranges::equal(part.weight.input_order(), first.input_order())) {
      return {};
    }
  }
  return {format, {first.input_order().begin(), first.input_order().end()}};
}

WeightFormat per_channel(Codes codes) { return {codes, kLargestGroup, /*per_channel=*/true}; }

bool takes_inputs_in(Codes codes, WeightFormat format) {
  return format.codes == codes && takes_quantized_inputs(format);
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

void choose_encodings(const WeightRecipe& recipe, Plan& plan) {
  const Codes stored = stored_layer_format(plan).codes;
  const Codes codes = recipe.codes.value_or(stored);
  const bool shared_with_prompts = codes != Codes::kNone && codes == recipe.prompt_codes;
  for_each_layer_linear(plan, [&](Linear& stage) {
    stage.encoding = stored_encoding(stage);
    if (shared_with_prompts) {
      if (!takes_inputs_in(codes, stage.encoding.format)) stage.encoding = {per_channel(codes)};
    } else if (codes != stored && codes != stage.encoding.format.codes) {
      const int usual = default_group_size(codes, plan.dimensions.hidden_size);
      stage.encoding = {.format = {codes, recipe.group_size.value_or(usual)}};
    }
  });

  // The head runs alone after a prompt, with no step ahead of it that could gather its inputs.
  Linear& head = plan.head();
  if (head.parts.front().weight.input_order().empty()) head.encoding = stored_encoding(head);
  if (recipe.codes) quantize_head_and_embedding(plan);
}

// What the checkpoint declares for every part, if their codes are kept and can take such inputs.
// The parts share their inputs, and the largest of their fixed scales clips the fewest.
RowQuantizer declared_inputs(const Linear& stage) {
  RowQuantizer shared = stage.parts.front().weight.declared_inputs();
  if (!takes_inputs_in(shared.codes, stage.encoding.format)) return {};
  for (const Projection& part : stage.parts) {
    const RowQuantizer own = part.weight.declared_inputs();
    if (own.codes != shared.codes || !stage.encoding.keeps(part.weight)) return {};
    const bool fixed = own.fixed_scale > 0 && shared.fixed_scale > 0;
    shared.fixed_scale = fixed ? std::max(own.fixed_scale, shared.fixed_scale) : 0;
  }
  return shared;
}

void choose_prompt_inputs(std::optional<Codes> wanted, Linear& stage) {
  const RowQuantizer declared = declared_inputs(stage);
  const Codes codes = wanted.value_or(declared.codes);
  if (codes == Codes::kNone) return;
  RowQuantizer& inputs = stage.prompt_inputs;
  inputs = codes == declared.codes ? declared : RowQuantizer{codes};
  // Behind a norm, outliers lie in few columns, so their extra bits are cheap. The hidden units
  // have them everywhere.
  inputs.keeps_outliers =
      codes == Codes::kInt8 && stage.input == Input::kResidual && inputs.fixed_scale == 0;
  if (takes_inputs_in(codes, stage.encoding.format)) return;
  stage.prompt_copy = Encoding{per_channel(codes), stage.encoding.input_order};
}

template <class FormatOf>
WeightFormat commonest_format(const Plan& plan, FormatOf format_of) {
  std::map<std::tuple<Codes, int, bool>, int64_t> weights;
  for_each_layer_linear(plan, [&](const Linear& stage) {
    for (const Projection& part : stage.parts) {
      const WeightFormat format = format_of(stage, part);
      if (!format.quantized()) continue;
      weights[{format.codes, format.group_size, format.per_channel}] +=
          int64_t{part.weight.rows()} * stage.inputs();
    }
  });
  if (weights.empty()) return {};
  const auto most =
      std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; });
  const auto [codes, group_size, is_per_channel] = most->first;
  return {codes, group_size, is_per_channel};
}

}  // namespace

void apply_recipe(const WeightRecipe& recipe, Plan& plan) {
  if (recipe.group_size > kLargestFittedGroup) {
    fail<std::logic_error>("the quantiser takes no groups of ", *recipe.group_size);
  }
  if (recipe.codes != Codes::kNone) choose_encodings(recipe, plan);
  for_each_layer_linear(plan,
                        [&](Linear& stage) { choose_prompt_inputs(recipe.prompt_codes, stage); });
}

WeightFormat stored_layer_format(const Plan& plan) {
  return commonest_format(
      plan, [](const Linear&, const Projection& part) { return part.weight.format(); });
}

WeightFormat layer_format(const Plan& plan) {
  return commonest_format(
      plan, [](const Linear& stage, const Projection&) { return stage.encoding.format; });
}

Codes prompt_codes(const Plan& plan) {
  const auto format_of = [](const Linear& stage, const Projection&) {
    return WeightFormat{stage.prompt_inputs.codes};
  };
  return commonest_format(plan, format_of).codes;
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

std::string_view name_of_weights(const Plan& plan, DType precision) {
  const WeightFormat format = layer_format(plan);
  return format.quantized() ? name_of(format.codes) : name_of(precision);
}

std::string_view name_of_prefill(const Plan& plan) {
  const Codes codes = prompt_codes(plan);
  return codes == Codes::kNone ? "exact" : name_of(codes);
}

}  // namespace warpfuse
