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

bool device_holds(const WeightRecipe& recipe, WeightFormat format) {
  return recipe.device == nullptr || recipe.device->holds(format);
}

Encoding stored_encoding(const WeightRecipe& recipe, const Matrix& matrix) {
  if (!device_holds(recipe, matrix.format())) return {};
  return {matrix.format(), {matrix.input_order().begin(), matrix.input_order().end()}};
}

WeightFormat per_channel(QuantType type) { return {type, kLargestGroup, /*per_channel=*/true}; }

bool takes_inputs_in(QuantType type, WeightFormat format) {
  return format.type == type && takes_quantized_inputs(format);
}

int default_group_size(QuantType type, int hidden_size) {
  if (bits_of(type) == 4) return hidden_size >= kWideModel ? 128 : 64;
  return hidden_size % 128 == 0 ? 128 : 64;
}

// Per-channel weights are also weights in groups, all with the same scale.
bool have_common_format(WeightFormat a, WeightFormat b) { return a.includes(b) || b.includes(a); }

// That holds all of a Linear's experts exactly, with their inputs in their own order.
std::optional<WeightFormat> common_format(const Linear& linear) {
  WeightFormat common = linear.parts.front().weight.format();
  for (const Projection& part : linear.parts) {
    const WeightFormat format = part.weight.format();
    if (!have_common_format(common, format) || !part.weight.input_order().empty()) return {};
    common.per_channel &= format.per_channel;
  }
  return common;
}

std::string storage_of(WeightFormat format) {
  if (!format.quantized()) return "floating point";
  return concat(name_of(format.type), " in groups of ", format.group_size);
}

// Chooses the encodings in a plan's layers.
class LayerEncoder {
 public:
  LayerEncoder(const WeightRecipe& recipe, Plan& plan)
      : recipe_(recipe),
        plan_(plan),
        stored_(stored_layer_format(plan).type),
        type_(recipe.type.value_or(stored_)) {}

  // A router stays in floating point, since its errors would change which experts run.
  void encode(size_t index) const {
    Linear& linear = std::get<Linear>(plan_.stages[index]);
    if (linear.experts) {
      linear.encoding = {format_of_experts(linear, index)};
    } else if (!std::holds_alternative<Route>(plan_.stages[index + 1])) {
      encode_dense(index);
    }
  }

 private:
  // Splits the Linear at `index` into the runs of its parts that can share an encoding.
  void encode_dense(size_t index) const {
    const std::vector<Projection>& parts = std::get<Linear>(plan_.stages[index]).parts;
    std::vector<int> counts;
    for (size_t part = 0; part < parts.size(); ++part) {
      if (part == 0 || !can_share(parts[part - 1], parts[part])) counts.push_back(0);
      ++counts.back();
    }
    if (counts.size() > 1) split_linear(plan_, index, counts);
    for_each_linear(std::span(plan_.stages).subspan(index, counts.size()), [&](Linear& linear) {
      linear.encoding = encoding_of(linear.parts.front());
      for (const Projection& part : linear.parts) {
        linear.encoding.format.per_channel &= encoding_of(part).format.per_channel;
      }
    });
  }

  // Experts are nearly all of a model's memory. They are quantised again only into fewer bits,
  // since any other type would add to their error and save nothing.
  WeightFormat format_of_experts(const Linear& linear, size_t index) const {
    if (recipe_.type == QuantType::kNone) return {};
    const std::optional<WeightFormat> stored = common_format(linear);
    if (!stored && type_ == stored_) refuse_experts(linear, index);
    if (!stored) return grouped();
    if (!stored->quantized() || !device_holds(recipe_, *stored))
      return recipe_.type ? grouped() : WeightFormat{};
    return type_ == stored_ || bits_of(stored->type) <= bits_of(type_) ? *stored : grouped();
  }

  [[noreturn]] void refuse_experts(const Linear& linear, size_t index) const {
    const auto layer = std::ranges::count_if(std::span(plan_.stages).first(index), mixes_rows) - 1;
    const WeightFormat first = linear.parts.front().weight.format();
    const auto other = std::ranges::find_if(linear.parts, [&](const Projection& part) {
      return !have_common_format(first, part.weight.format());
    });
    const QuantType cure = stored_ == QuantType::kInt8 ? QuantType::kFp8 : QuantType::kInt8;
    fail<ModelError>(
        "the experts of layer ", layer, " cannot run as they are stored, since ",
        other == linear.parts.end() ? "their groups are scattered over the inputs (act-order)"
                                    : concat("some are ", storage_of(first), " and some ",
                                             storage_of(other->weight.format())),
        "; precision \"", name_of(cure), "\" quantises them again, and \"bf16\" dequantises them");
  }

  WeightFormat grouped() const {
    const int usual = default_group_size(type_, plan_.dimensions.hidden_size);
    return {type_, recipe_.group_size.value_or(usual)};
  }

  Encoding encoding_of(const Projection& part) const {
    if (recipe_.type == QuantType::kNone) return {};
    if (!part.quantizable) return stored_encoding(recipe_, part.weight);
    const WeightFormat format = part.weight.format();
    if (type_ != QuantType::kNone && type_ == recipe_.prefill_type) {
      if (!takes_inputs_in(type_, format)) return {per_channel(type_)};
    } else if (type_ != stored_ && type_ != format.type) {
      return {grouped()};
    }
    return stored_encoding(recipe_, part.weight);
  }

  bool may_quantize_inputs(const Projection& part) const {
    return part.quantizable &&
           recipe_.prefill_type.value_or(part.weight.declared_inputs().type) != QuantType::kNone;
  }

  // A part that is not quantizable would keep the inputs of the other exact too.
  bool can_share(const Projection& first, const Projection& second) const {
    if (first.quantizable != second.quantizable &&
        (may_quantize_inputs(first) || may_quantize_inputs(second))) {
      return false;
    }
    const Encoding a = encoding_of(first);
    const Encoding b = encoding_of(second);
    return have_common_format(a.format, b.format) && a.input_order == b.input_order;
  }

  const WeightRecipe& recipe_;
  Plan& plan_;
  const QuantType stored_;  // of most weights
  const QuantType type_;
};

// Of an embedding or the head, so that tied ones agree. The head runs alone after a prompt, with no
// step ahead of it that could gather its inputs.
Encoding table_encoding(const WeightRecipe& recipe, const Matrix& table) {
  if (recipe.type == QuantType::kNone) return {};
  Encoding stored = stored_encoding(recipe, table);
  if (stored.format.quantized() && stored.input_order.empty()) return stored;
  return {recipe.type ? WeightFormat{QuantType::kInt8, 64} : WeightFormat{}};
}

void choose_encodings(const WeightRecipe& recipe, Plan& plan) {
  const LayerEncoder encoder(recipe, plan);
  for (size_t index = plan.head_stage(); index-- > 0;) {
    if (std::holds_alternative<Linear>(plan.stages[index])) encoder.encode(index);
  }
  plan.head().encoding = table_encoding(recipe, plan.head().parts.front().weight);
  for (Stage& stage : plan.stages) {
    if (auto* embed = std::get_if<Embed>(&stage))
      embed->encoding = table_encoding(recipe, embed->tokens);
  }
}

// What the checkpoint declares for every part, if their codes are kept and can take such inputs.
RowQuantizer declared_inputs(const Linear& stage) {
  RowQuantizer shared = stage.parts.front().weight.declared_inputs();
  if (!takes_inputs_in(shared.type, stage.encoding.format)) return {};
  for (const Projection& part : stage.parts) {
    if (!stage.encoding.keeps(part.weight)) return {};
    shared = shared_quantizer(shared, part.weight.declared_inputs());
  }
  return shared;
}

void choose_prefill_quantizer(std::optional<QuantType> wanted, Linear& stage) {
  if (stage.experts || !std::ranges::all_of(stage.parts, &Projection::quantizable)) return;
  const RowQuantizer declared = declared_inputs(stage);
  const QuantType type = wanted.value_or(declared.type);
  if (type == QuantType::kNone) return;
  RowQuantizer& inputs = stage.prefill_quantizer;
  inputs = type == declared.type ? declared : RowQuantizer{type};
  // Behind a norm, outliers lie in few columns, so their extra bits are cheap. The hidden units
  // have them everywhere.
  inputs.keeps_outliers = type == QuantType::kInt8 && stage.prologue && inputs.fixed_scale == 0;
  if (takes_inputs_in(type, stage.encoding.format)) return;
  stage.prefill_copy = Encoding{per_channel(type), stage.encoding.input_order};
}

template <class FormatOf>
WeightFormat commonest_format(const Plan& plan, FormatOf format_of) {
  std::map<std::tuple<QuantType, int, bool>, int64_t> weights;
  for_each_linear(plan.layers(), [&](const Linear& stage) {
    for (const Projection& part : stage.parts) {
      const WeightFormat format = format_of(stage, part);
      if (!format.quantized()) continue;
      weights[{format.type, format.group_size, format.per_channel}] +=
          int64_t{part.weight.rows()} * stage.inputs();
    }
  });
  if (weights.empty()) return {};
  const auto most =
      std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; });
  const auto [type, group_size, is_per_channel] = most->first;
  return {type, group_size, is_per_channel};
}

}  // namespace

void apply_recipe(const WeightRecipe& recipe, Plan& plan) {
  if (recipe.group_size > kLargestFittedGroup) {
    fail<std::logic_error>("the quantiser takes no groups of ", *recipe.group_size);
  }
  choose_encodings(recipe, plan);
  for_each_linear(plan.layers(),
                  [&](Linear& stage) { choose_prefill_quantizer(recipe.prefill_type, stage); });
}

WeightFormat stored_layer_format(const Plan& plan) {
  return commonest_format(
      plan, [](const Linear&, const Projection& part) { return part.weight.format(); });
}

WeightFormat layer_format(const Plan& plan) {
  return commonest_format(
      plan, [](const Linear& stage, const Projection&) { return stage.encoding.format; });
}

QuantType prefill_type(const Plan& plan) {
  const auto format_of = [](const Linear& stage, const Projection&) {
    return WeightFormat{stage.prefill_quantizer.type};
  };
  return commonest_format(plan, format_of).type;
}

double bits_per_weight(WeightFormat format, int columns, int float_bits, const Device* device) {
  if (!format.quantized()) return float_bits;
  if (const auto own = device != nullptr ? device->own_bits(format) : std::nullopt) return *own;
  const QuantTraits traits = traits_of(format.type);
  const int bytes = format.groups(columns) * traits.group_scale_bytes() + format.subscales(columns);
  return traits.bits + 8.0 * bytes / columns;
}

double bits_per_layer_weight(const Plan& plan, int float_bits, const Device* device) {
  double bits = 0;
  double weights = 0;
  for_each_linear(plan.layers(), [&](const Linear& stage) {
    const double count = static_cast<double>(stage.outputs()) * stage.inputs() * stage.matrices();
    bits += count * bits_per_weight(stage.encoding.format, stage.inputs(), float_bits, device);
    weights += count;
  });
  return bits / weights;
}

std::string_view name_of_weights(const Plan& plan, DType dtype) {
  const WeightFormat format = layer_format(plan);
  return format.quantized() ? name_of(format.type) : name_of(dtype);
}

std::string_view name_of_prefill(const Plan& plan) {
  const QuantType type = prefill_type(plan);
  return type == QuantType::kNone ? "exact" : name_of(type);
}

}  // namespace warpfuse
