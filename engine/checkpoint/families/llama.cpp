// Llama 2 to 3.3 and SmolLM2: RMSNorm, RoPE, grouped KV heads and a gated MLP.
#include "checkpoint/families/llama.h"

#include <cmath>
#include <utility>

namespace warpfuse {
namespace {

constexpr std::string_view kLlamaDefaults =
    R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6})";

// A base model is saved with no prefix, and a multimodal one has had two over the years.
Module find_body(const Module& root) {
  if (root["layers"].exists()) return root;
  for (const auto* prefix : {"model.language_model", "language_model.model", "language_model"}) {
    if (root[prefix]["layers"].exists()) return root[prefix];
  }
  return root["model"];
}

}  // namespace

LlamaReader::LlamaReader(const ModelConfig& file, const Module& root, const LlamaVariant& variant)
    : config(file.with_defaults(variant.defaults).with_defaults(kLlamaDefaults)),
      body(find_body(root)),
      width(read_size(config["hidden_size"])),
      mlp_size(read_size(config["intermediate_size"])),
      heads(read_heads(config["num_attention_heads"], config["num_key_value_heads"],
                       config["head_dim"], width)),
      layers(read_size(config["num_hidden_layers"])),
      epsilon(static_cast<float>(read_positive(config["rms_norm_eps"]))),
      root_(root),
      variant_(variant),
      activation_(read_activation(config[variant.activation_key], Activation::kSilu)) {}

ModelSpec LlamaReader::read_ends() const {
  ModelSpec spec{.dimensions = {read_size(config["vocab_size"]), width}};
  const Module wrapped_head = root_["language_model.lm_head"];
  read_embedding_and_head(spec, body["embed_tokens"],
                          wrapped_head.exists() ? wrapped_head : root_["lm_head"],
                          config.ties_embeddings());
  spec.final_norm = read_norm(body["norm"], width);
  return spec;
}

LayerSpec LlamaReader::read_layer(int index, int widening) const {
  const Module module = body["layers"][index];
  LayerSpec layer{.attention_norm = read_norm(module["input_layernorm"], width),
                  .activation = activation_};
  const Norm after_attention = read_norm(module["post_attention_layernorm"], width);
  if (variant_.post_norms) {
    layer.attention_post_norm = after_attention;
    layer.mlp_norm = read_norm(module["pre_feedforward_layernorm"], width);
    layer.mlp_post_norm = read_norm(module["post_feedforward_layernorm"], width);
  } else {
    layer.mlp_norm = after_attention;
  }
  if (variant_.add_mixture != nullptr) {
    variant_.add_mixture(layer, *this, index);
  } else {
    add_mlp(layer, module["mlp"], mlp_size * widening);
  }
  return layer;
}

void LlamaReader::add_mlp(LayerSpec& layer, const Module& mlp, int size) const {
  const std::vector<Projection> gate_up = mlp.linears(
      {{"gate_proj", size}, {"up_proj", size}}, variant_.fused_gate_up, width, variant_.mlp_bias);
  layer.gate = gate_up[0];
  layer.up = gate_up[1];
  layer.down = mlp["down_proj"].linear(size, width, variant_.mlp_bias);
}

void LlamaReader::add_attention(LayerSpec& layer, int index, HeadShape shape,
                                KeysAndValues stored) const {
  const Module attention = body["layers"][index]["self_attn"];
  const int kv_width = shape.kv_heads * shape.head_size;
  std::vector<Module::Part> parts{{"q_proj", shape.first_key() * shape.head_size}};
  if (stored != KeysAndValues::kNeither) parts.push_back({"k_proj", kv_width});
  if (stored == KeysAndValues::kBoth) parts.push_back({"v_proj", kv_width});
  const std::vector<Projection> projections = attention.linears(
      parts, variant_.fused_query_key_value, width, variant_.query_key_value_bias);
  const auto head_norm = [&](std::string_view name) {
    return variant_.query_key_norm ? read_norm(attention[name], shape.head_size) : Norm{};
  };

  layer.heads = shape;
  layer.query = projections[0];
  layer.query_norm = head_norm("q_norm");
  layer.rope = 0;
  layer.attention_scale = static_cast<float>(1 / std::sqrt(shape.head_size));
  layer.output =
      attention["o_proj"].linear(shape.heads * shape.head_size, width, variant_.output_bias);
  if (stored == KeysAndValues::kNeither) return;
  layer.key = projections[1];
  layer.value = projections.back();
  layer.key_norm = head_norm("k_norm");
  layer.key_scale = attention.cache_scale("k");
  layer.value_scale = attention.cache_scale("v");
}

Norm LlamaReader::read_norm(const Module& norm, int size) const {
  return variant_.zero_centered_gains ? norm.zero_centered_rms_norm(size, epsilon)
                                      : norm.rms_norm(size, epsilon);
}

void set_rope(ModelSpec& spec, RopeReading reading) {
  spec.dimensions.max_positions = reading.max_positions;
  spec.ropes = {std::move(reading.rope)};
  spec.long_rope = std::move(reading.long_rope);
}

ModelSpec read_llama_variant(const ModelConfig& config, const Module& root,
                             const LlamaVariant& variant) {
  const LlamaReader reader(config, root, variant);
  RopeReading rope = read_rope(reader.config, reader.heads.head_size, variant.rope);
  ModelSpec spec = reader.read_ends();
  set_rope(spec, std::move(rope));
  for (int index = 0; index < reader.layers; ++index) {
    reader.add_attention(spec.layers.emplace_back(reader.read_layer(index)), index, reader.heads);
  }
  return spec;
}

void check_llama(const ModelConfig& config) {
  refuse_per_layer_config(config);
  check_layer_types(config, "sliding_attention");
}

ModelSpec read_llama(const ModelConfig& config, const Module& root) {
  const bool attention_bias = config["attention_bias"].value_or(false);
  return read_llama_variant(config, root,
                            {.query_key_value_bias = attention_bias,
                             .output_bias = attention_bias,
                             .mlp_bias = config["mlp_bias"].value_or(false)});
}

}  // namespace warpfuse
