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
    Family{"gemma3", read_gemma3, check_gemma3, /*multimodal=*/true},
    Family{"gemma3_text", read_gemma3, check_gemma3},
    Family{"gemma4", read_gemma4, check_gemma4, /*multimodal=*/true},
    Family{"gemma4_text", read_gemma4, check_gemma4},
    Family{"gemma4_unified", read_gemma4_unified, check_gemma4, /*multimodal=*/true},
    Family{"gemma4_unified_text", read_gemma4_unified, check_gemma4},
    Family{"gpt2", read_gpt2},
    Family{"gpt_oss", read_gpt_oss, check_gpt_oss},
    Family{"granite", read_granite},
    Family{"granitemoe", read_granitemoe, check_llama_mixture},
    Family{"llama", read_llama},
    Family{"ministral3", read_ministral3},
    Family{"mistral", read_mistral},
    Family{"mistral3", read_mistral3, check_mistral3, /*multimodal=*/true},
    Family{"mixtral", read_mixtral, check_llama_mixture},
    Family{"muse_glimmer", read_muse_glimmer, check_muse_glimmer, /*multimodal=*/true},
    Family{"muse_glimmer_text", read_muse_glimmer, check_muse_glimmer},
    Family{
        .model_type = "phi3", .read = read_phi3, .adopted_code = "modeling_phi3.Phi3ForCausalLM"},
    Family{"qwen2", read_qwen2},
    Family{"qwen3", read_qwen3},
    Family{"qwen3_5", read_qwen3_5, check_qwen3_5, /*multimodal=*/true, read_qwen3_5_mtp},
    Family{"qwen3_5_moe", read_qwen3_5_moe, check_qwen3_5_moe, /*multimodal=*/true,
           read_qwen3_5_moe_mtp},
    Family{"qwen3_5_moe_text", read_qwen3_5_moe, check_qwen3_5_moe, /*multimodal=*/false,
           read_qwen3_5_moe_mtp},
    Family{"qwen3_5_text", read_qwen3_5, check_qwen3_5, /*multimodal=*/false, read_qwen3_5_mtp},
    Family{"qwen3_moe", read_qwen3_moe, check_llama_mixture},
    Family{"qwen3_next", read_qwen3_next, check_qwen3_5_moe, /*multimodal=*/false,
           read_qwen3_next_mtp},
    Family{"smollm3", read_smollm3},
};

void refuse_other_heads(const Json& architectures) {
  const std::vector<Json> classes = architectures.items();
  const auto generates_text = [](const Json& entry) {
    const auto name = entry.as<std::string>();
    return name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel") ||
           name.ends_with("ForConditionalGeneration");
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
  const ModelConfig text(config, family.multimodal);
  if (!text["is_causal"].value_or(true)) {
    text["is_causal"].reject("which is not supported; use a causal language model");
  }
  family.check(text);
}

// FP32 where the matrices disagree, since it alone holds them all exactly.
DType stored_dtype(const ModelSpec& spec) {
  std::optional<DType> common;
  for (const LayerSpec& layer : spec.layers) {
    std::vector matrices = {&layer.query, &layer.key, &layer.value, &layer.output,
                            &layer.gate,  &layer.up,  &layer.down};
    if (const auto& linear = layer.linear_attention) {
      matrices.insert(matrices.end(), {&linear->channels, &linear->z});
    }
    if (layer.mixture) {
      for (const auto& [gate, up, down] : layer.mixture->experts) {
        matrices.insert(matrices.end(), {&gate, &up, &down});
      }
    }
    for (const Projection* projection : matrices) {
      const Matrix& matrix = projection->weight;
      if (!matrix || matrix.format().quantized()) continue;
      if (common && matrix.dtype() != *common) return DType::kF32;
      common = matrix.dtype();
    }
  }
  return common.value_or(spec.token_embedding.dtype());
}

}  // namespace

void check_layer_types(const ModelConfig& config, std::string_view other_type) {
  for (const Json& type : config["layer_types"].items()) {
    const auto name = type.as<std::string>();
    if (name != "full_attention" && name != other_type) {
      type.reject("which is not supported; use a model with full_attention or ", other_type);
    }
  }
}

void refuse_per_layer_config(const ModelConfig& config) {
  if (!config["per_layer_config"].members().empty()) {
    config["per_layer_config"].reject("which is not supported; use a model whose layers are alike");
  }
}

const Family& find_family(const Json& config) {
  const Json model_type = config["model_type"];
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type.as<std::string>()) {
      refuse_unsupported_settings(config, family);
      return family;
    }
  }
  model_type.reject("which is not supported; use a model of one of these types: ",
                    join(kFamilies, ", ", &Family::model_type));
}

ModelSpec read_spec(const Family& family, const Json& config,
                    std::shared_ptr<TensorSource> tensors) {
  ModelSpec spec = family.read(ModelConfig(config, family.multimodal), Module(*tensors));
  spec.stored_dtype = stored_dtype(spec);
  spec.storage = std::move(tensors);
  return spec;
}

}  // namespace warpfuse
