// SmolLM3: Llama with no RoPE in every fourth layer. Those layers may have a window.
#include "checkpoint/families/llama.h"

namespace warpfuse {
namespace {

constexpr std::string_view kSmolLm3Defaults =
    R"({"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": true})";

// Despite its name, "no_rope_layers" holds a 1 for each layer that has RoPE.
void remove_rope(std::vector<LayerSpec>& layers, const ModelConfig& config) {
  const Json list = config["no_rope_layers"];
  if (!list) {
    const Json stated = config["no_rope_layer_interval"];
    const size_t interval = stated ? read_size(stated) : 4;
    for (size_t index = interval - 1; index < layers.size(); index += interval) {
      layers[index].rope.reset();
    }
    return;
  }
  const std::vector<Json> rotates = list.items();
  if (rotates.size() < layers.size()) {
    list.reject("but must have an entry for each of the ", layers.size(),
                " layers; correct the file");
  }
  for (size_t index = 0; index < layers.size(); ++index) {
    if (rotates[index].as<int>() == 0) layers[index].rope.reset();
  }
}

// "layer_types" counts whatever "use_sliding_window" says.
void add_windows(std::vector<LayerSpec>& layers, const ModelConfig& config) {
  const bool listed = static_cast<bool>(config["layer_types"]);
  const bool switched_on = config["use_sliding_window"].value_or(false);
  if (!config["sliding_window"] || !(listed || switched_on)) return;
  apply_sliding_window(layers, config, /*first_sliding_layer=*/0);
  for (LayerSpec& layer : layers) {
    if (!listed && layer.rope) layer.window = 0;
  }
}

}  // namespace

ModelSpec read_smollm3(const ModelConfig& config, const Module& root) {
  const bool attention_bias = config["attention_bias"].value_or(false);
  ModelSpec spec = read_llama_variant(config, root,
                                      {.defaults = kSmolLm3Defaults,
                                       .query_key_value_bias = attention_bias,
                                       .output_bias = attention_bias,
                                       .mlp_bias = config["mlp_bias"].value_or(false)});
  remove_rope(spec.layers, config);
  add_windows(spec.layers, config);
  return spec;
}

}  // namespace warpfuse
