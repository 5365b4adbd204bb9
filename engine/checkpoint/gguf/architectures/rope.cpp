// A GGUF file's RoPE, as transformers' "rope_parameters".
#include <algorithm>

#include "checkpoint/gguf/architectures/architecture.h"

namespace warpfuse::gguf {
namespace {

void add_yarn(const Translation& model, nlohmann::json& rope) {
  const auto setting = [&](std::string_view key) { return model[concat("rope.scaling.", key)]; };
  rope["original_max_position_embeddings"] =
      setting("original_context_length").integer_or(model["context_length"].integer());
  rope["beta_fast"] = setting("yarn_beta_fast").number_or(32);
  rope["beta_slow"] = setting("yarn_beta_slow").number_or(1);
  rope["truncate"] = setting("yarn_truncate").flag_or(true);
  if (const double weight = setting("yarn_log_multiplier").number_or(0); weight != 0) {
    rope["mscale"] = 1;
    rope["mscale_all_dim"] = weight;
  }
  // The converter writes either of two settings here. Published models raise the magnitude with the
  // first, which replaces it, and lower it with the second, which multiplies it.
  if (const double factor = setting("yarn_attn_factor").number_or(1); factor > 1) {
    rope["attention_factor"] = factor;
  } else {
    rope["attn_factor"] = factor * setting("attn_factor").number_or(1);
  }
}

void add_longrope(Translation& model, nlohmann::json& rope) {
  rope["rope_type"] = "longrope";
  rope["short_factor"] = model.tensors.take_factors("rope_factors_short.weight");
  rope["long_factor"] = model.tensors.take_factors("rope_factors_long.weight");
  rope["attention_factor"] = model["rope.scaling.attn_factor"].number_or(1);
  model.copy("rope.scaling.original_context_length", "original_max_position_embeddings");
}

}  // namespace

double share_of(int part, int whole) {
  return part == whole ? 1 : (part + 0.25) / std::max(whole, 1);
}

nlohmann::json read_rope_parameters(Translation& model, int head_size, double default_theta) {
  nlohmann::json rope = {
      {"rope_theta", model["rope.freq_base"].number_or(default_theta)},
      {"partial_rotary_factor",
       share_of(model["rope.dimension_count"].integer_or(head_size), head_size)}};
  const Value type = model["rope.scaling.type"];
  const std::string_view name = type.text_or("linear");
  const double factor =
      model["rope.scaling.factor"].number_or(model["rope.scale_linear"].number_or(0));
  if (name == "longrope" || model.tensors.has("rope_factors_long.weight")) {
    add_longrope(model, rope);
  } else if (name != "none" && name != "linear" && name != "yarn") {
    type.reject("which is not supported; use a model with none, linear, yarn or longrope");
  } else if (name != "none" && factor != 0) {
    rope["rope_type"] = name;
    rope["factor"] = factor;
    if (name == "yarn") add_yarn(model, rope);
  }
  return rope;
}

}  // namespace warpfuse::gguf
