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
    Family{"gpt2", read_gpt2},        //
    Family{"llama", read_llama},      //
    Family{"mistral", read_mistral},  //
    Family{"qwen2", read_qwen2},      //
    Family{"qwen3", read_qwen3},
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

void refuse_unsupported_settings(const Json& config) {
  refuse_other_heads(config["architectures"]);
  if (const Json code = config["auto_map"]["AutoModelForCausalLM"]) {
    code.reject("but a checkpoint's own code is never run; if the model is a plain ",
                config["model_type"].as<std::string>(), ", remove \"auto_map\"");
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
      refuse_unsupported_settings(config);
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
