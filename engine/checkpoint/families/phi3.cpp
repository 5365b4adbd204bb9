// Phi-3 with a 4k context: Llama with fused projections, and one window for all layers.
#include "checkpoint/config.h"
#include "checkpoint/families/llama.h"

namespace warpfuse {

// Phi-3's only scaling is LongRoPE, which its older configs call "su" or "yarn".
void check_phi3(const Json& config) {
  for (const std::string_view section : {"rope_scaling", "rope_parameters"}) {
    for (const std::string_view key : {"rope_type", "type"}) {
      const Json type = config[section][key];
      if (type.value_or<std::string>("default") == "default") continue;
      type.reject("but Phi-3's scaled RoPE (longrope) is not supported; use a model without it, ",
                  "such as one with a 4k context");
    }
  }
}

ModelSpec read_phi3(const Json& config, const Module& root) {
  ModelSpec spec = read_llama_variant(config, root,
                                      {.fused_query_key_value = "qkv_proj",
                                       .fused_gate_up = "gate_up_proj",
                                       .default_max_positions = 4096,
                                       .default_epsilon = 1e-5});
  if (const Json window = config["sliding_window"]) {
    for (LayerSpec& layer : spec.layers) layer.window = read_length(window);
  }
  return spec;
}

}  // namespace warpfuse
