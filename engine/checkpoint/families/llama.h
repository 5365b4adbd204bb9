// Llama's decoder, for the families that describe themselves by how they differ from it.
#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/families/family.h"

namespace warpfuse {

struct LlamaVariant {
  bool query_key_value_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool query_key_norm = false;
  std::string_view fused_query_key_value, fused_gate_up;  // modules that stack these parts
  // What transformers assumes where config.json is silent.
  int default_max_positions = 2048;
  std::optional<int> default_head_size;  // unset: the width over the heads
  double default_rope_theta = 10000;
  double default_epsilon = 1e-6;
  bool tied_by_default = false;
};

ModelSpec read_llama_variant(const Json& config, const Module& root, const LlamaVariant& variant);

}  // namespace warpfuse
