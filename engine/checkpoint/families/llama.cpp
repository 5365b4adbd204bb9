// Llama 2 to 3.3 and SmolLM2: RMSNorm, RoPE, grouped KV heads and a gated MLP.
#include "checkpoint/families/llama.h"

#include <cmath>

#include "checkpoint/config.h"
#include "checkpoint/rope.h"

namespace warpfuse {
namespace {

HeadShape read_heads(const Json& config, int hidden_size, const LlamaVariant& variant) {
  const int heads = read_size(config["num_attention_heads"]);
  const Json kv_head_count = config["num_key_value_heads"];
  const int kv_heads = kv_head_count ? read_size(kv_head_count) : heads;
  if (heads % kv_heads != 0) {
    kv_head_count.reject("but must divide the ", heads, " attention heads; correct the file");
  }
  const Json head_dim = config["head_dim"];
  const int head_size = head_dim.value_or(variant.default_head_size.value_or(hidden_size / heads));
  check_head_size(head_size, head_dim ? head_dim : config["num_attention_heads"]);
  return {heads, kv_heads, head_size};
}

// What all layers have in common.
struct LayerSettings {
  int width;
  HeadShape heads;
  int mlp_size;
  float epsilon;
  Activation activation;
};

LayerSpec read_layer(const Module& layer, const LayerSettings& settings,
                     const LlamaVariant& variant) {
  const auto [width, heads, mlp_size, epsilon, activation] = settings;
  const int query_width = heads.heads * heads.head_size;
  const int kv_width = heads.kv_heads * heads.head_size;
  const Module attention = layer["self_attn"];
  const auto head_norm = [&](std::string_view name) {
    return variant.query_key_norm
               ? attention[name].rms_norm(settings.heads.head_size, settings.epsilon)
               : Norm{};
  };
  const Norm attention_norm = layer["input_layernorm"].rms_norm(width, epsilon);
  const std::vector<Projection> query_key_value =
      attention.linears({{"q_proj", query_width}, {"k_proj", kv_width}, {"v_proj", kv_width}},
                        variant.fused_query_key_value, width, variant.query_key_value_bias);
  const std::vector<Projection> gate_up =
      layer["mlp"].linears({{"gate_proj", mlp_size}, {"up_proj", mlp_size}}, variant.fused_gate_up,
                           width, variant.mlp_bias);
  return {
      .heads = heads,
      .attention_norm = attention_norm,
      .query = query_key_value[0],
      .key = query_key_value[1],
      .value = query_key_value[2],
      .output = attention["o_proj"].linear(query_width, width, variant.output_bias),
      .query_norm = head_norm("q_norm"),
      .key_norm = head_norm("k_norm"),
      .rope = 0,
      .attention_scale = static_cast<float>(1 / std::sqrt(heads.head_size)),
      .mlp_norm = layer["post_attention_layernorm"].rms_norm(width, epsilon),
      .gate = gate_up[0],
      .up = gate_up[1],
      .down = layer["mlp.down_proj"].linear(mlp_size, width, variant.mlp_bias),
      .activation = activation,
      .key_scale = attention.cache_scale("k"),
      .value_scale = attention.cache_scale("v"),
  };
}

}  // namespace

ModelSpec read_llama_variant(const Json& config, const Module& root, const LlamaVariant& variant) {
  const int width = read_size(config["hidden_size"]);
  const LayerSettings settings{
      .width = width,
      .heads = read_heads(config, width, variant),
      .mlp_size = read_size(config["intermediate_size"]),
      .epsilon = static_cast<float>(read_positive(config["rms_norm_eps"], variant.default_epsilon)),
      .activation = read_activation(config["hidden_act"], Activation::kSilu),
  };
  const int layers = read_size(config["num_hidden_layers"]);
  const Json positions = config["max_position_embeddings"];
  const auto [rope, max_positions] =
      read_rope(config, settings.heads.head_size,
                positions ? read_length(positions) : variant.default_max_positions,
                variant.default_rope_theta);
  ModelSpec spec{.dimensions = {read_size(config["vocab_size"]), width, max_positions},
                 .ropes = {rope}};

  const Module body = root["layers"].exists() ? root : root["model"];
  read_embedding_and_head(spec, body["embed_tokens"], root["lm_head"],
                          config["tie_word_embeddings"].value_or(variant.tied_by_default));
  for (int index = 0; index < layers; ++index) {
    spec.layers.push_back(read_layer(body["layers"][index], settings, variant));
  }
  spec.final_norm = body["norm"].rms_norm(width, settings.epsilon);
  return spec;
}

ModelSpec read_llama(const Json& config, const Module& root) {
  const bool attention_bias = config["attention_bias"].value_or(false);
  return read_llama_variant(config, root,
                            {.query_key_value_bias = attention_bias,
                             .output_bias = attention_bias,
                             .mlp_bias = config["mlp_bias"].value_or(false)});
}

}  // namespace warpfuse
