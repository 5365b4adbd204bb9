// Granite: Llama with factors on the embedding, the scores, both branches and the logits.
#include "checkpoint/families/llama.h"

namespace warpfuse {

void scale_as_granite(ModelSpec& spec, const ModelConfig& config, const Module& root) {
  // In place of multiplying each branch, the residual stream is held divided by that factor. Only
  // the norms read it, and with a scaled epsilon they give what they gave before.
  const Json branch_factor = config["residual_multiplier"];
  const double branch = read_positive(branch_factor, 1);
  const float epsilon = derive_positive(spec.final_norm.epsilon / (branch * branch), branch_factor);
  spec.embedding_scale =
      derive_positive(read_positive(config["embedding_multiplier"], 1) / branch, branch_factor);
  for (LayerSpec& layer : spec.layers) {
    layer.attention_norm.epsilon = layer.mlp_norm.epsilon = epsilon;
    if (layer.mixture) layer.mixture->router_norm = layer.mixture->norm = layer.mlp_norm;
    layer.attention_scale = static_cast<float>(read_positive(config["attention_multiplier"], 1));
  }
  spec.final_norm.epsilon = epsilon;
  spec.final_norm.gain = root.scaled(
      spec.final_norm.gain, static_cast<float>(1 / read_positive(config["logits_scaling"], 1)));
}

ModelSpec read_granite(const ModelConfig& config, const Module& root) {
  ModelSpec spec = read_llama(config, root);
  scale_as_granite(spec, config, root);
  return spec;
}

}  // namespace warpfuse
