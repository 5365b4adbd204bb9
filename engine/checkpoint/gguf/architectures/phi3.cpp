// Phi-3 to Phi-4, which keep their fused projections.
#include "checkpoint/gguf/architectures/architecture.h"

namespace warpfuse::gguf {

void translate_phi3(Translation& model) {
  model.config["model_type"] = "phi3";
  model.config["rope_parameters"] = read_rope_parameters(model, model.head_size());
  if (const int window = model["attention.sliding_window"].integer_or(0)) {
    model.config["sliding_window"] = window;
  }
  model.tensors.names().add({{"self_attn.qkv_proj", "attn_qkv"}, {"mlp.gate_up_proj", "ffn_up"}});
}

}  // namespace warpfuse::gguf
