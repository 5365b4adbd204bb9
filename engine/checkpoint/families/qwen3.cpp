// Qwen3: Llama with a norm on each query and key head, and Qwen2's window.
#include "checkpoint/families/llama.h"

namespace warpfuse {
namespace {

constexpr std::string_view kQwen3Defaults =
    R"({"max_position_embeddings": 32768, "head_dim": 128})";

}  // namespace

ModelSpec read_qwen3(const ModelConfig& config, const Module& root) {
  const bool attention_bias = config["attention_bias"].value_or(false);
  ModelSpec spec = read_llama_variant(config, root,
                                      {.defaults = kQwen3Defaults,
                                       .query_key_value_bias = attention_bias,
                                       .output_bias = attention_bias,
                                       .query_key_norm = true});
  if (config["use_sliding_window"].value_or(false)) {
    apply_sliding_window(spec.layers, config, config["max_window_layers"].value_or(28));
  }
  return spec;
}

}  // namespace warpfuse
