// Muse Glimmer. Its queries and keys are interleaved as Llama's are, and only the layers with a
// window rotate them.
#include "checkpoint/gguf/architectures/architecture.h"

namespace warpfuse::gguf {
namespace {

// The model's Q/K norms have no gains. The converter makes some up, to carry the queries' factor.
float take_constant_gain(Translation& model, std::string_view norm) {
  std::vector<float> gains;
  for (int layer = 0; layer < model.layers; ++layer) {
    const std::string name = concat("blk.", layer, '.', norm, ".weight");
    const std::vector<float> own = model.tensors.take_factors(name);
    if (layer == 0 && !own.empty()) gains.assign(own.size(), own.front());
    if (own.empty() || own != gains) {
      fail<ModelError>(model.tensors.file().name(), ": ", shown(name), " is not the constant ",
                       "that Muse Glimmer has", kConvertAgain);
    }
  }
  return gains.front();
}

// The pattern is a flag for each layer, or the period with which a full layer comes.
void read_windows(Translation& model) {
  model.copy("attention.sliding_window", "sliding_window");
  const Value pattern = model["attention.sliding_window_pattern"];
  if (pattern.is_list()) return model.set_layer_types(pattern, "sliding_attention");
  const int period = pattern.integer_or(4);
  for (int layer = 1; layer <= model.layers; ++layer) {
    const bool is_full = period > 0 && layer % period == 0;
    model.config["layer_types"].push_back(is_full ? "full_attention" : "sliding_attention");
  }
}

}  // namespace

void translate_muse_glimmer(Translation& model) {
  translate_as_llama(model, "muse_glimmer_text");
  read_windows(model);
  const double theta = model.config["rope_parameters"]["rope_theta"];
  for (int layer = 0; layer < model.layers; ++layer) {
    const bool is_full = model.config["layer_types"][layer] == "full_attention";
    model.config["layer_rope_theta"].push_back(is_full ? 0 : theta);
  }
  model.config["qk_scale_factor"] =
      take_constant_gain(model, "attn_q_norm") * take_constant_gain(model, "attn_k_norm");
  model.copy("logit_scale", "output_multiplier");
  model.copy("final_logit_softcapping", "final_logit_softcapping");
  model.restore_zero_centered_gains(
      {"attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"}, /*final_norm=*/false);
  model.tensors.names().add_post_norms();
  model.tensors.names().add({{"self_attn.gate_proj", "attn_gate"}});
}

}  // namespace warpfuse::gguf
