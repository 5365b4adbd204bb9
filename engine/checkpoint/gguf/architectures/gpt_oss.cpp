// gpt-oss, whose experts the converter has transposed, and split into gate and up.
#include "checkpoint/gguf/architectures/architecture.h"

namespace warpfuse::gguf {

void translate_gpt_oss(Translation& model) {
  model.config["model_type"] = "gpt_oss";
  model.copy("attention.sliding_window", "sliding_window");
  // Every gpt-oss has YaRN without truncation, though not every file says so.
  nlohmann::json& rope = model.config["rope_parameters"] =
      read_rope_parameters(model, model.head_size());
  if (!model["rope.scaling.type"] && rope.contains("factor")) {
    rope["rope_type"] = "yarn";
    rope["original_max_position_embeddings"] =
        model["rope.scaling.original_context_length"].integer();
  }
  if (!rope.contains("rope_type")) rope["rope_type"] = "default";
  if (rope["rope_type"] == "yarn") {
    rope["truncate"] = model["rope.scaling.yarn_truncate"].flag_or(false);
  }
  // From ollama's names.
  model.rename_in_layers("attn_out.weight", "attn_output.weight");
  model.rename_in_layers("attn_out.bias", "attn_output.bias");
  model.rename_in_layers("attn_sinks", "attn_sinks.weight");
  model.rename_in_layers("ffn_norm.weight", "post_attention_norm.weight");
  model.config["attention_bias"] = model.tensors.has("blk.0.attn_output.bias");

  model.tensors.names().add({{"post_attention_layernorm", "post_attention_norm"},
                             {"self_attn.sinks", "attn_sinks.weight"},
                             {"mlp.router", "ffn_gate_inp"}});
  model.split_attention();
}

}  // namespace warpfuse::gguf
