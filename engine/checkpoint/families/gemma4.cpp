// Gemma 4: wider heads in the full layers, normed values and a scalar on each layer. In E2B and E4B
// the last layers read earlier caches, and every layer has an embedding of its own.
#include <cmath>
#include <iomanip>
#include <map>
#include <numbers>

#include "checkpoint/families/gemma.h"
#include "checkpoint/families/mixture.h"

namespace warpfuse {
namespace {

constexpr std::string_view kGemma4Defaults = R"({
  "vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072,
  "global_head_dim": 512, "sliding_window": 512, "hidden_size_per_layer_input": 256,
  "vocab_size_per_layer_input": 262144,
  "rope_parameters": {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})";

constexpr std::string_view kUnifiedDefaults = R"({
  "max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0})";

// Published configs describe the full layers' heads, and transformers saves them layer by layer.
HeadShape read_layer_heads(const GemmaReader& reader, int index, bool full) {
  const ModelConfig& config = reader.config;
  const auto heads_with = [&](const Json& kv_heads, const Json& head_size) {
    return read_heads(config["num_attention_heads"],
                      kv_heads ? kv_heads : config["num_key_value_heads"],
                      head_size ? head_size : config["head_dim"], reader.width);
  };
  if (const Json by_layer = config["per_layer_config"]) {
    // Its keys may be padded with zeros, to the length of the longest.
    const std::string key = std::to_string(index);
    const auto digits = static_cast<int>(std::to_string(reader.layers - 1).size());
    const Json own =
        by_layer[by_layer[key] ? key : concat(std::setfill('0'), std::setw(digits), key)];
    return heads_with(own["num_key_value_heads"], own["head_dim"]);
  }
  if (!full) return reader.heads;
  const bool keys_as_values = config["attention_k_eq_v"].value_or(false);
  return heads_with(config[keys_as_values ? "num_global_key_value_heads" : "num_key_value_heads"],
                    config["global_head_dim"]);
}

// The factors 1/√width before the norm and 1/√2 after the sum are folded into the two terms.
void add_layer_inputs(ModelSpec& spec, const GemmaReader& reader) {
  const Json size_setting = reader.config["hidden_size_per_layer_input"];
  if (size_setting.as<int>() == 0) return;
  const int size = read_size(size_setting, kMaxSize / reader.layers);
  const int vocab_size = spec.dimensions.vocab_size;
  const Json rows = reader.config["vocab_size_per_layer_input"];
  if (read_size(rows) < vocab_size) {
    rows.reject("but must cover the vocabulary of ", vocab_size, "; correct the file");
  }
  const Module& body = reader.body;
  const int all = size * reader.layers;
  const Matrix table = body["embed_tokens_per_layer"].embedding(read_size(rows), all);
  Projection projection = body["per_layer_model_projection"].linear(reader.width, all);
  projection.quantizable = false;
  Norm norm = reader.read_norm(body["per_layer_projection_norm"], size);
  norm.epsilon =
      derive_positive(double{norm.epsilon} * reader.width, reader.config["rms_norm_eps"]);
  norm.gain = body.scaled(norm.gain, 1 / std::numbers::sqrt2_v<float>);

  for (int index = 0; index < reader.layers; ++index) {
    const Module layer = body["layers"][index];
    const int first = index * size;
    spec.layers[index].input = {
        .embedding = table.slice_rows(0, vocab_size).slice_columns(first, size),
        .embedding_scale = static_cast<float>(std::sqrt(size / 2.0)),
        .projection = slice_outputs(projection, first, size),
        .norm = norm,
        .gate = layer["per_layer_input_gate"].linear(reader.width, size),
        .output = layer["per_layer_projection"].linear(size, reader.width),
        .output_norm = reader.read_norm(layer["post_per_layer_input_norm"], reader.width),
    };
  }
}

}  // namespace

void check_gemma4(const ModelConfig& config) {
  check_layer_types(config, "sliding_attention");
  if (config["enable_moe_block"].value_or(false)) check_expert_counts(config);
  const Json both_ways = config["use_bidirectional_attention"];
  if (both_ways.value_or<std::string>("vision") != "vision") {
    both_ways.reject("which is not supported; use a causal language model");
  }
  for (const auto& [layer, settings] : config["per_layer_config"].members()) {
    for (const auto& [key, value] : settings.members()) {
      if (key == "head_dim" || key == "num_key_value_heads") continue;
      value.reject("which is not supported; use a model whose layers differ only in their heads");
    }
  }
}

ModelSpec read_gemma4(const ModelConfig& config, const Module& root) {
  const GemmaReader reader(config, root, kGemma4Defaults, /*zero_centered_gains=*/false);
  std::vector<bool> full = read_full_layers(config, reader.layers, /*interval=*/6);
  full.back() = true;
  const Json sharing = config["num_kv_shared_layers"];
  const int first_sharing = reader.layers - (sharing.value_or(0) == 0 ? 0 : read_size(sharing));
  const int widening = config["use_double_wide_mlp"].value_or(false) ? 2 : 1;
  const bool keys_as_values = config["attention_k_eq_v"].value_or(false);

  ModelSpec spec = reader.read_gemma_ends();
  std::map<bool, int> last_cache;  // of the full layers, and of the others
  for (int index = 0; index < reader.layers; ++index) {
    const HeadShape heads = read_layer_heads(reader, index, full[index]);
    const bool shares = index >= first_sharing;
    LayerSpec& layer = spec.layers.emplace_back(reader.read_layer(index, shares ? widening : 1));
    if (shares) {
      const auto source = last_cache.find(full[index]);
      if (source == last_cache.end() || spec.layers[source->second].heads != heads) {
        sharing.reject("which leaves layer ", index, " no cache of its own kind; correct the file");
      }
      reader.add_attention(layer, index, heads, KeysAndValues::kNeither);
      layer.cache_of = source->second;
    } else {
      using enum KeysAndValues;
      reader.add_attention(layer, index, heads,
                           full[index] && keys_as_values ? kKeysAsBoth : kBoth);
      layer.value_norm = root.rms_norm_without_gain(heads.head_size, reader.epsilon);
      last_cache[full[index]] = index;
    }
    layer.attention_scale = 1;
    const Module module = reader.body["layers"][index];
    layer.residual_scale = module.scalar("layer_scalar");
    if (config["enable_moe_block"].value_or(false)) {
      layer.mixture = read_gemma4_mixture(reader, module);
    }
    reader.set_layer_type(spec, full[index]);
  }
  add_layer_inputs(spec, reader);
  return spec;
}

// Gemma 4 12B, whose text model is the same under another name.
ModelSpec read_gemma4_unified(const ModelConfig& config, const Module& root) {
  return read_gemma4(config.with_defaults(kUnifiedDefaults), root);
}

}  // namespace warpfuse
