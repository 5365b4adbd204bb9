// Muse Glimmer: Gemma's four norms in a layer, a normed embedding, and a gate on attention's
// result. Three layers in four have a window and RoPE, and the others have neither.
#include <vector>

#include "checkpoint/families/llama.h"
#include "checkpoint/row_order.h"

namespace warpfuse {
namespace {

constexpr std::string_view kGlimmerDefaults = R"({
  "vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968, "num_hidden_layers": 52,
  "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "sliding_window": 2048,
  "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8,
  "qk_scale_factor": 3.87, "output_multiplier": 0.19611613513818404,
  "final_logit_softcapping": 20})";

// Where the config lists no layers, every fourth is global, counting back from the last.
std::vector<bool> usual_global_layers(int layers) {
  std::vector<bool> global(layers);
  for (int index = layers - 1; index >= 0; index -= 4) global[index] = true;
  return global;
}

std::vector<bool> read_layers_without_rope(const Json& thetas, int layers) {
  if (!thetas) return usual_global_layers(layers);
  if (std::ssize(thetas.items()) != layers) {
    thetas.reject("but must have an entry for each of the ", layers, " layers; correct the file");
  }
  std::vector<bool> without;
  for (const Json& theta : thetas.items()) without.push_back(theta.as<double>() == 0);
  return without;
}

// The gates are a matrix of their own, but each must follow its head's query.
void add_output_gates(LayerSpec& layer, const Module& gate_proj) {
  Matrix& queries = layer.query.weight;
  const Matrix gates = gate_proj.linear(queries.columns(), queries.rows()).weight;
  const std::vector head_sizes(layer.heads.heads, layer.heads.head_size);
  queries = stack_rows(queries, gates).gather_rows(order_by_part(/*groups=*/2, head_sizes));
  layer.heads.gated = true;
}

LayerSpec read_glimmer_layer(const LlamaReader& reader, int index) {
  LayerSpec layer = reader.read_layer(index);
  layer.attention_post_norm.epsilon = layer.mlp_post_norm.epsilon =
      static_cast<float>(read_positive(reader.config["post_norm_eps"]));
  reader.add_attention(layer, index, reader.heads);
  add_output_gates(layer, reader.body["layers"][index]["self_attn.gate_proj"]);
  layer.query_norm = layer.key_norm =
      reader.body.rms_norm_without_gain(reader.heads.head_size, reader.epsilon);
  const Json factor = reader.config["qk_scale_factor"];
  layer.attention_scale = derive_positive(layer.attention_scale * read_positive(factor), factor);
  return layer;
}

// The final norm's gain is not 1 + w, and takes up the factor on the logits.
ModelSpec read_glimmer_ends(const LlamaReader& reader) {
  ModelSpec spec = reader.read_ends();
  spec.embedding_norm_epsilon = reader.epsilon;
  spec.final_norm.gain =
      reader.body.scaled(reader.body["norm"].gain("weight", reader.width),
                         static_cast<float>(read_positive(reader.config["output_multiplier"])));
  spec.logit_cap = static_cast<float>(read_positive(reader.config["final_logit_softcapping"]));
  return spec;
}

}  // namespace

void check_muse_glimmer(const ModelConfig& config) {
  check_llama(config);
  if (const Json bias = config["attention_bias"]; bias.value_or(false)) {
    bias.reject("which is not supported; use a model without it");
  }
  // transformers documents a theta for each layer, but rotates them all by the model's.
  const double usual = read_positive(config["rope_parameters"]["rope_theta"],
                                     read_positive(config["rope_theta"], 10000));
  for (const Json& theta : config["layer_rope_theta"].items()) {
    if (theta.as<double>() == 0 || theta.as<double>() == usual) continue;
    theta.reject("which is not supported; use a model where it is 0 or the rope_theta of ", usual);
  }
}

ModelSpec read_muse_glimmer(const ModelConfig& config, const Module& root) {
  const LlamaReader reader(config, root,
                           {.defaults = kGlimmerDefaults,
                            .zero_centered_gains = true,
                            .post_norms = true,
                            .activation_key = "hidden_activation"});
  const std::vector<bool> full = config["layer_types"]
                                     ? read_full_layers(config, reader.layers, /*interval=*/1)
                                     : usual_global_layers(reader.layers);
  const std::vector<bool> without_rope =
      read_layers_without_rope(config["layer_rope_theta"], reader.layers);

  ModelSpec spec = read_glimmer_ends(reader);
  set_rope(spec, read_rope(reader.config, reader.heads.head_size, {}));
  for (int index = 0; index < reader.layers; ++index) {
    LayerSpec& layer = spec.layers.emplace_back(read_glimmer_layer(reader, index));
    if (!full[index]) layer.window = read_length(reader.config["sliding_window"]);
    if (without_rope[index]) layer.rope.reset();
  }
  return spec;
}

}  // namespace warpfuse
