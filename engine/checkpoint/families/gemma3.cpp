// Gemma 3: gains of 1 + w, and a scale on the scores that need not follow from the head's size.
#include <cmath>

#include "checkpoint/families/gemma.h"

namespace warpfuse {
namespace {

constexpr std::string_view kGemma3Defaults = R"({
  "vocab_size": 262208, "num_hidden_layers": 26, "max_position_embeddings": 131072,
  "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6})";

}  // namespace

void check_gemma3(const ModelConfig& config) {
  check_llama(config);
  if (const Json both_ways = config["use_bidirectional_attention"]; both_ways.value_or(false)) {
    both_ways.reject("which is not supported; use a causal language model");
  }
}

ModelSpec read_gemma3(const ModelConfig& config, const Module& root) {
  const GemmaReader reader(config, root, kGemma3Defaults, /*zero_centered_gains=*/true);
  const std::vector<bool> full =
      read_full_layers(config, reader.layers, read_size(reader.config["sliding_window_pattern"]));
  const double scale = 1 / std::sqrt(read_positive(reader.config["query_pre_attn_scalar"]));

  ModelSpec spec = reader.read_gemma_ends();
  for (int index = 0; index < reader.layers; ++index) {
    LayerSpec& layer = spec.layers.emplace_back(reader.read_layer(index));
    reader.add_attention(layer, index, reader.heads);
    layer.attention_scale = static_cast<float>(scale);
    reader.set_layer_type(spec, full[index]);
  }
  return spec;
}

}  // namespace warpfuse
