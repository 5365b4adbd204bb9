// GPT-2: learned positions, LayerNorm, one fused QKV matrix, biases everywhere, and no gate.
#include <cmath>

#include "checkpoint/families/family.h"

namespace warpfuse {
namespace {

// transformers lets the names that other families use override GPT-2's own.
Json setting(const ModelConfig& config, std::string_view own, std::string_view common) {
  return config[common] ? config[common] : config[own];
}

HeadShape read_equal_heads(const Json& head_count, int width) {
  const int heads = read_size(head_count);
  if (width % heads != 0)
    head_count.reject("but must divide the width of ", width, "; correct the file");
  check_head_size(width / heads, head_count);
  return {heads, heads, width / heads};
}

float attention_scale(const ModelConfig& config, int head_size, int layer) {
  double scale = config["scale_attn_weights"].value_or(true) ? 1 / std::sqrt(head_size) : 1;
  if (config["scale_attn_by_inverse_layer_idx"].value_or(false)) scale /= layer + 1;
  return static_cast<float>(scale);
}

}  // namespace

ModelSpec read_gpt2(const ModelConfig& config, const Module& root) {
  if (config["add_cross_attention"].value_or(false)) {
    config["add_cross_attention"].reject("which is not supported; use a decoder-only model");
  }
  const int width = read_size(setting(config, "n_embd", "hidden_size"));
  const HeadShape heads = read_equal_heads(setting(config, "n_head", "num_attention_heads"), width);
  const int mlp_size = config["n_inner"] ? read_size(config["n_inner"]) : 4 * width;
  const int layers = read_size(setting(config, "n_layer", "num_hidden_layers"));
  const Json positions = setting(config, "n_positions", "max_position_embeddings");
  ModelSpec spec{.dimensions = {read_size(config["vocab_size"]), width,
                                positions ? read_size(positions) : 1024}};
  const auto epsilon = static_cast<float>(read_positive(config["layer_norm_epsilon"], 1e-5));
  const auto activation = read_activation(config["activation_function"], Activation::kGeluTanh);

  const Module body = root["h"].exists() ? root : root["transformer"];
  read_embedding_and_head(spec, body["wte"], root["lm_head"],
                          config["tie_word_embeddings"].value_or(true));
  spec.position_embedding = body["wpe"].position_embedding(spec.dimensions.max_positions, width);
  for (int index = 0; index < layers; ++index) {
    const Module layer = body["h"][index];
    const Projection fused = layer["attn.c_attn"].conv1d(width, 3 * width);
    spec.layers.push_back({
        .heads = heads,
        .attention_norm = layer["ln_1"].layer_norm(width, epsilon),
        .query = slice_outputs(fused, 0, width),
        .key = slice_outputs(fused, width, width),
        .value = slice_outputs(fused, 2 * width, width),
        .output = layer["attn.c_proj"].conv1d(width, width),
        .attention_scale = attention_scale(config, heads.head_size, index),
        .mlp_norm = layer["ln_2"].layer_norm(width, epsilon),
        .up = layer["mlp.c_fc"].conv1d(width, mlp_size),
        .down = layer["mlp.c_proj"].conv1d(mlp_size, width),
        .activation = activation,
    });
  }
  spec.final_norm = body["ln_f"].layer_norm(width, epsilon);
  return spec;
}

}  // namespace warpfuse
