// Qwen2 and Qwen2.5: Llama with biases on query, key and value, and a window on the later layers.
#include "checkpoint/families/llama.h"

namespace warpfuse {

ModelSpec read_qwen2(const ModelConfig& config, const Module& root) {
  ModelSpec spec = read_llama_variant(
      config, root,
      {.defaults = R"({"max_position_embeddings": 32768})", .query_key_value_bias = true});
  if (config["use_sliding_window"].value_or(false)) {
    apply_sliding_window(spec.layers, config, config["max_window_layers"].value_or(28));
  }
  return spec;
}

}  // namespace warpfuse
