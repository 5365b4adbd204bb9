// Qwen3: Llama with a norm on each query and key head, and Qwen2's window.
#include "checkpoint/config.h"
#include "checkpoint/families/llama.h"

namespace warpfuse {

ModelSpec read_qwen3(const Json& config, const Module& root) {
  const bool attention_bias = config["attention_bias"].value_or(false);
  ModelSpec spec = read_llama_variant(config, root,
                                      {.query_key_value_bias = attention_bias,
                                       .output_bias = attention_bias,
                                       .query_key_norm = true,
                                       .default_max_positions = 32768,
                                       .default_head_size = 128});
  if (config["use_sliding_window"].value_or(false)) {
    apply_sliding_window(spec.layers, config, config["max_window_layers"].value_or(28));
  }
  return spec;
}

}  // namespace warpfuse
