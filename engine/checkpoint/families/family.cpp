#include "checkpoint/families/family.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/join.h"

namespace warpfuse {
namespace {

constexpr std::array kFamilies = {
    Family{"gpt2", read_gpt2},
    Family{"llama", read_llama},
    Family{"mistral", read_mistral},
    Family{"phi3", read_phi3, check_phi3, "modeling_phi3.Phi3ForCausalLM"},
    Family{"qwen2", read_qwen2},
    Family{"qwen3", read_qwen3},
    Family{"smollm3", read_smollm3},
};

void refuse_other_heads(const Json& architectures) {
  const std::vector<Json> classes = architectures.items();
  const auto generates_text = [](const Json& entry) {
    const auto name = entry.as<std::string>();
    return name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel");
  };
  if (!classes.empty() && std::ranges::none_of(classes, generates_text)) {
    architectures.reject("which does not generate text; use a causal language model");
  }
}

// A fine-tuned model names the repository too: "owner/name--module.Class".
bool is_adopted(const Json& code, const Family& family) {
  if (family.adopted_code.empty()) return false;
  const auto name = code.as<std::string>();
  return name == family.adopted_code || name.ends_with(concat("--", family.adopted_code));
}

void refuse_unsupported_settings(const Json& config, const Family& family) {
  refuse_other_heads(config["architectures"]);
  const Json code = config["auto_map"]["AutoModelForCausalLM"];
  if (code && !is_adopted(code, family)) {
    code.reject("but a checkpoint's own code is never run; if the model is a plain ",
                family.model_type, ", remove \"auto_map\"");
  }
  if (!config["is_causal"].value_or(true)) {
    config["is_causal"].reject("which is not supported; use a causal language model");
  }
  if (!config["per_layer_config"].members().empty()) {
    config["per_layer_config"].reject("which is not supported; use a model whose layers are alike");
  }
  for (const Json& type : config["layer_types"].items()) {
    const auto name = type.as<std::string>();
    if (name != "full_attention" && name != "sliding_attention") {
      type.reject("which is not supported; use a model with full or sliding attention");
    }
  }
}

// FP32 where the matrices disagree, since it alone holds them all exactly.
DType stored_dtype(const ModelSpec& spec) {
  std::optional<DType> common;
  for (const LayerSpec& layer : spec.layers) {
    for (const Projection* projection : {&layer.query, &layer.key, &layer.value, &layer.output,
                                         &layer.gate, &layer.up, &layer.down}) {
      const TensorView& floats = projection->weight.floats();
      if (!floats) continue;
      if (common && floats.dtype != *common) return DType::kF32;
      common = floats.dtype;
    }
  }
  return common.value_or(spec.token_embedding.dtype);
}

}  // namespace

const Family& find_family(const Json& config) {
  const Json model_type = config["model_type"];
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type.as<std::string>()) {
      refuse_unsupported_settings(config, family);
      if (family.check != nullptr) family.check(config);
      return family;
    }
  }
  model_type.reject("which is not supported; use a model of one of these types: ",
                    join(kFamilies, ", ", &Family::model_type));
}

ModelSpec read_spec(const Family& family, const Json& config,
                    std::shared_ptr<TensorSource> tensors) {
  ModelSpec spec = family.read(config, Module(*tensors));
  spec.stored_dtype = stored_dtype(spec);
  spec.storage = std::move(tensors);
  return spec;
}

}  // namespace warpfuse
