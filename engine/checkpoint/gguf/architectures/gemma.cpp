// Gemma 3 and Gemma 4.
#include <algorithm>

#include "checkpoint/gguf/architectures/architecture.h"

namespace warpfuse::gguf {
namespace {

void translate_gemma(Translation& model, std::string_view model_type) {
  model.config["model_type"] = model_type;
  model.config["rope_parameters"] = {
      {"full_attention", read_rope_parameters(model, model.head_size(), /*default_theta=*/1e6)},
      {"sliding_attention", {{"rope_theta", model["rope.freq_base_swa"].number_or(1e4)}}}};
  if (const double cap = model["final_logit_softcapping"].number_or(0); cap != 0) {
    model.config["final_logit_softcapping"] = cap;
  }
  model.copy("attention.sliding_window", "sliding_window");
  if (const Value pattern = model["attention.sliding_window_pattern"]; pattern.is_list()) {
    model.set_layer_types(pattern, "sliding_attention");
  }
  model.tensors.names().add_post_norms();
  model.split_attention();
}

// The full layers rotate only their fastest pairs. The file divides the others' frequency by 10^30.
void read_proportional_rope(Translation& model) {
  const std::vector<float> divisors = model.tensors.take_factors("rope_freqs.weight");
  const auto still = std::ranges::find_if(divisors, [](float each) { return each != 1; });
  if (2 * std::ssize(divisors) != model.head_size() ||
      std::any_of(still, divisors.end(), [](float each) { return each < 1e20F; })) {
    fail<ModelError>(model.tensors.file().name(), ": \"rope_freqs.weight\" is not Gemma 4's ",
                     "proportional RoPE", kConvertAgain);
  }
  nlohmann::json& rope = model.config["rope_parameters"]["full_attention"];
  rope["rope_type"] = "proportional";
  rope["partial_rotary_factor"] =
      share_of(static_cast<int>(still - divisors.begin()), model.head_size() / 2);
}

// The file's head size is that of the full layers, and the config's that of the others.
void read_heads_by_layer(Translation& model) {
  const Value stated = model["attention.head_count_kv"];
  const std::vector<int> kv_heads = stated.integers();
  if (kv_heads.size() != 1 && std::ssize(kv_heads) != model.layers) {
    stated.reject("but must be one count, or one for each layer", kConvertAgain);
  }
  const Value sliding_size = model["attention.key_length_swa"];
  for (int layer = 0; layer < model.layers; ++layer) {
    const bool is_full = model.config["layer_types"][layer] == "full_attention";
    model.config["per_layer_config"][std::to_string(layer)] = {
        {"num_key_value_heads", kv_heads[layer % kv_heads.size()]},
        {"head_dim", is_full ? model.head_size() : sliding_size.integer()}};
  }
}

void read_shared_caches(Translation& model) {
  const int sharing = model["attention.shared_kv_layers"].integer_or(0);
  const std::vector<int> widths = model["feed_forward_length"].integers();
  model.config["num_kv_shared_layers"] = sharing;
  model.config["use_double_wide_mlp"] = !widths.empty() && widths.back() != widths.front();
  // Published checkpoints hold keys and values that these layers never compute.
  for (int layer = std::max(model.layers - sharing, 0); layer < model.layers; ++layer) {
    for (const char* part : {"k.", "v.", "k_norm."}) {
      model.tensors.drop(concat("blk.", layer, ".attn_", part));
    }
  }
  model.config["attention_k_eq_v"] =
      model.in_layers("attn_v.weight").size() < model.in_layers("attn_k.weight").size();
}

}  // namespace

void translate_gemma3(Translation& model) {
  translate_gemma(model, "gemma3_text");
  model.restore_zero_centered_gains({"attn_norm", "attn_q_norm", "attn_k_norm",
                                     "post_attention_norm", "ffn_norm", "post_ffw_norm"});
  if (const Value pattern = model["attention.sliding_window_pattern"]; !pattern.is_list()) {
    const bool slides = model["attention.sliding_window"].integer_or(0) > 0;
    model.config["sliding_window_pattern"] = slides ? pattern.integer_or(6) : 1;
  }
  // No key has this. It is the head's size except in the 27B, which llama.cpp too knows by depth.
  constexpr int kLayersOf27B = 62;
  model.config["query_pre_attn_scalar"] =
      model.layers == kLayersOf27B ? model.width() / model.heads() : model.head_size();
  // ollama's own files leave out the scaling that every Gemma 3 with this context has.
  constexpr int kStretchedContext = 131072;
  nlohmann::json& rope = model.config["rope_parameters"]["full_attention"];
  if (!model["rope.scaling.type"] && !rope.contains("factor") &&
      model["context_length"].integer() == kStretchedContext) {
    rope.update({{"rope_type", "linear"}, {"factor", 8}});
  }
}

void translate_gemma4(Translation& model) {
  translate_gemma(model, "gemma4_text");
  if (!model.config.contains("layer_types")) {
    model["attention.sliding_window_pattern"].reject("but must be a list", kConvertAgain);
  }
  read_proportional_rope(model);
  read_heads_by_layer(model);
  read_shared_caches(model);
  model.config.update(
      {{"hidden_size_per_layer_input", model["embedding_length_per_layer_input"].integer_or(0)},
       {"vocab_size_per_layer_input", model.config["vocab_size"]},
       {"enable_moe_block", model.has_experts()}});
  model.copy("expert_used_count", "top_k_experts");
  model.tensors.names().add({{"layer_scalar", "layer_output_scale.weight"},
                             {"model.embed_tokens_per_layer", "per_layer_token_embd"},
                             {"model.per_layer_model_projection", "per_layer_model_proj"},
                             {"model.per_layer_projection_norm", "per_layer_proj_norm"},
                             {"per_layer_input_gate", "inp_gate"},
                             {"per_layer_projection", "proj"},
                             {"post_per_layer_input_norm", "post_norm"},
                             {"router.proj", "ffn_gate_inp"},
                             {"router.scale", "ffn_gate_inp.scale"},
                             {"router.per_expert_scale", "ffn_down_exps.scale"},
                             {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
                             {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
                             {"post_feedforward_layernorm_2", "post_ffw_norm_2"}});
  model.tensors.names().add_experts("experts");
}

}  // namespace warpfuse::gguf
