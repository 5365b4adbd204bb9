#include "checkpoint/adapter/lora_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

#include "checkpoint/config.h"

namespace warpfuse {
namespace {

constexpr int kDefaultRankAndAlpha = 8;
constexpr std::string_view kMergeInPeft = "merge it with PEFT's merge_and_unload, and save that";

// The other ways to start take a part out of the base, which the adapter then lacks.
constexpr std::array<std::string_view, 5> kStartsFromBase = {"gaussian", "eva", "orthogonal",
                                                             "mica", "nora"};
// PEFT turns each variant of LoRA on with a key "use_..." or "..._config". These are implemented,
// or matter only to training or to the start.
constexpr std::array<std::string_view, 8> kKnownVariants = {
    "use_dora",   "use_rslora",   "astra_config",   "corda_config",
    "eva_config", "loftq_config", "lora_ga_config", "megatron_config"};

bool is_set(const Json& value) {
  return value.is_array() || value.is_object() ? value.size() > 0 : value.value_or(false);
}

bool is_other_variant(const std::string& key) {
  return (key.starts_with("use_") || key.ends_with("_config") || key == "layer_replication" ||
          key == "target_parameters") &&
         std::ranges::count(kKnownVariants, key) == 0;
}

void refuse_other_adapters(const Json& config) {
  if (config["peft_type"].as<std::string>() != "LORA") {
    config["peft_type"].reject("but only LORA is supported; if PEFT can, ", kMergeInPeft);
  }
  if (config["task_type"].value_or<std::string>("CAUSAL_LM") != "CAUSAL_LM") {
    config["task_type"].reject("which does not generate text; use an adapter for CAUSAL_LM");
  }
  if (const Json start = config["init_lora_weights"];
      start.is_string() && std::ranges::count(kStartsFromBase, start.as<std::string>()) == 0) {
    start.reject("so the adapter needs a changed base; ", kMergeInPeft);
  }
  if (const Json tokens = config["alora_invocation_tokens"]; is_set(tokens)) {
    tokens.reject("but an adapter that starts within a prompt cannot be merged; use a plain LoRA");
  }
  for (const auto& [key, value] : config.members()) {
    if (is_other_variant(key) && is_set(value)) {
      value.reject("which is not supported; if PEFT can, ", kMergeInPeft);
    }
  }
  if (config["use_dora"].value_or(false) && config["lora_bias"].value_or(false)) {
    config["lora_bias"].reject("which PEFT does not allow with DoRA; correct the file");
  }
}

template <class Overrides>
Json setting_of(std::string_view module, const Overrides& overrides, const Json& usual) {
  for (const auto& [pattern, value] : overrides) {
    if (pattern.find(module)) return value;
  }
  return usual;
}

}  // namespace

LoraConfig::LoraConfig(const std::filesystem::path& folder)
    : LoraConfig(read_json_text(folder / kAdapterConfig), folder / kAdapterConfig) {}

LoraConfig::LoraConfig(std::string_view text, const std::filesystem::path& file)
    : json_(Json::parse(text, file.string())) {
  refuse_other_adapters(json_);
  ranks_ = read_overrides(text, "rank_pattern");
  alphas_ = read_overrides(text, "alpha_pattern");
}

// Only a table, which lies one level down, gives its keys in the file's order.
LoraConfig::Overrides LoraConfig::read_overrides(std::string_view text,
                                                 std::string_view key) const {
  Overrides overrides;
  const Json values = json_[key];
  if (values.members().empty()) return overrides;
  const auto add = [&](std::string_view ending, const nlohmann::json& /*value*/) {
    try {
      overrides.emplace_back(Pattern::regex(concat(R"(\A(.*\.)?()", ending, ")$")), values[ending]);
    } catch (const std::invalid_argument& error) {
      values[ending].reject("but its key is no regular expression (", error.what(),
                            "); correct it");
    }
  };
  const Json::Table table{"file", key, add};
  Json::parse(concat(R"({"file": )", text, '}'), json_.source(), {&table, 1});
  return overrides;
}

int LoraConfig::rank(std::string_view module) const {
  const Json rank = setting_of(module, ranks_, json_["r"]);
  return rank ? read_size(rank) : kDefaultRankAndAlpha;
}

float LoraConfig::scale(std::string_view module) const {
  const Json alpha = setting_of(module, alphas_, json_["lora_alpha"]);
  const double rank = this->rank(module);
  const double divisor = json_["use_rslora"].value_or(false) ? std::sqrt(rank) : rank;
  const auto scale = static_cast<float>(alpha.value_or<double>(kDefaultRankAndAlpha) / divisor);
  if (!std::isfinite(scale)) alpha.reject("but must be a finite number; correct the file");
  return scale;
}

bool LoraConfig::saves(std::string_view tensor) const {
  const std::string path = concat('.', tensor);
  return std::ranges::any_of(json_["modules_to_save"].items(), [&](const Json& module) {
    return path.find(concat('.', module.as<std::string>(), '.')) != std::string::npos;
  });
}

Json LoraConfig::trained_tokens(std::string_view module) const {
  Json tokens = json_["trainable_token_indices"];
  if (!tokens.is_object()) return tokens;
  for (const auto& [name, list] : tokens.members()) {
    if (name.ends_with(module)) return list;
  }
  return tokens[module];
}

}  // namespace warpfuse
