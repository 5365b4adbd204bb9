// GPT-2: learned positions, LayerNorm, one fused QKV matrix, biases everywhere, and no gate.
#include <cmath>

#include "checkpoint/config.h"
#include "checkpoint/families/family.h"

namespace warpfuse {
namespace {

Dimensions read_dimensions(const Json& config) {
  // transformers lets the names that other families use override GPT-2's own.
  const auto setting = [&](std::string_view own, std::string_view common) {
    return config[common] ? config[common] : config[own];
  };
  const int hidden_size = read_size(setting("n_embd", "hidden_size"));
  const Json head_count = setting("n_head", "num_attention_heads");
  const int heads = read_size(head_count);
  if (hidden_size % heads != 0) {
    head_count.reject("but must divide the width of ", hidden_size, "; correct the file");
  }
  check_head_size(hidden_size / heads, head_count);
  const Json positions = setting("n_positions", "max_position_embeddings");
  return {
      .vocab_size = read_size(config["vocab_size"]),
      .hidden_size = hidden_size,
      .mlp_size = config["n_inner"] ? read_size(config["n_inner"]) : 4 * hidden_size,
      .heads = heads,
      .kv_heads = heads,
      .head_size = hidden_size / heads,
      .layers = read_size(setting("n_layer", "num_hidden_layers")),
      .max_positions = positions ? read_size(positions) : 1024,
  };
}

float attention_scale(const Json& config, int head_size, int layer) {
  double scale = config["scale_attn_weights"].value_or(true) ? 1 / std::sqrt(head_size) : 1;
  if (config["scale_attn_by_inverse_layer_idx"].value_or(false)) scale /= layer + 1;
  return static_cast<float>(scale);
}

}  // namespace

ModelSpec read_gpt2(const Json& config, const Module& root) {
  if (config["add_cross_attention"].value_or(false)) {
    config["add_cross_attention"].reject("which is not supported; use a decoder-only model");
  }
  ModelSpec spec{.dimensions = read_dimensions(config)};
  const Dimensions& sizes = spec.dimensions;
  const int width = sizes.hidden_size;
  const auto epsilon = static_cast<float>(read_positive(config["layer_norm_epsilon"], 1e-5));
  const auto activation = read_activation(config["activation_function"], Activation::kGeluTanh);

  const Module body = root["h"].exists() ? root : root["transformer"];
  read_embedding_and_head(spec, body["wte"], root["lm_head"],
                          config["tie_word_embeddings"].value_or(true));
  spec.position_embedding = body["wpe"].embedding(sizes.max_positions, width);
  for (int index = 0; index < sizes.layers; ++index) {
    const Module layer = body["h"][index];
    const Projection fused = layer["attn.c_attn"].conv1d(width, 3 * width);
    spec.layers.push_back({
        .attention_norm = layer["ln_1"].layer_norm(width, epsilon),
        .query = slice_outputs(fused, 0, width),
        .key = slice_outputs(fused, width, width),
        .value = slice_outputs(fused, 2 * width, width),
        .output = layer["attn.c_proj"].conv1d(width, width),
        .attention_scale = attention_scale(config, sizes.head_size, index),
        .mlp_norm = layer["ln_2"].layer_norm(width, epsilon),
        .up = layer["mlp.c_fc"].conv1d(width, sizes.mlp_size),
        .down = layer["mlp.c_proj"].conv1d(sizes.mlp_size, width),
        .activation = activation,
    });
  }
  spec.final_norm = body["ln_f"].layer_norm(width, epsilon);
  return spec;
}

}  // namespace warpfuse
