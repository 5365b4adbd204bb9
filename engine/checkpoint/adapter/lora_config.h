// adapter_config.json, as PEFT writes it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/json.h"
#include "text/pattern.h"

namespace warpfuse {

inline constexpr std::string_view kAdapterConfig = "adapter_config.json";

// Modules have the names that PEFT gave them, such as "model.layers.0.mlp.up_proj". Which of them
// are adapted is left to the tensors. Every error is a ModelError.
class LoraConfig {
 public:
  // Refuses what a merge into the plain base would get wrong.
  explicit LoraConfig(const std::filesystem::path& folder);

  Json operator[](std::string_view key) const { return json_[key]; }

  int rank(std::string_view module) const;
  float scale(std::string_view module) const;  // of B A
  // Whether "modules_to_save" says that the adapter has its own copy of a tensor.
  bool saves(std::string_view tensor) const;
  // The list in "trainable_token_indices" for an embedding or a head. It may be missing.
  Json trained_tokens(std::string_view module) const;

 private:
  using Overrides = std::vector<std::pair<Pattern, Json>>;  // the first that matches wins

  LoraConfig(std::string_view text, const std::filesystem::path& file);
  Overrides read_overrides(std::string_view text, std::string_view key) const;

  Json json_;
  Overrides ranks_, alphas_;
};

}  // namespace warpfuse
