// GPT-2, whose matrices the converter has transposed to [outputs, inputs].
#include "checkpoint/gguf/architectures/architecture.h"

namespace warpfuse::gguf {

void translate_gpt2(Translation& model) {
  model.config["model_type"] = "gpt2";
  model.config["n_inner"] = model.config["intermediate_size"];
  model.copy("attention.layer_norm_epsilon", "layer_norm_epsilon");
  model.tensors.names().add({{"transformer.wte", "token_embd"},
                             {"transformer.wpe", "position_embd"},
                             {"transformer.ln_f", "output_norm"},
                             {"ln_1", "attn_norm"},
                             {"attn.c_attn", "attn_qkv"},
                             {"attn.c_proj", "attn_output"},
                             {"ln_2", "ffn_norm"},
                             {"mlp.c_fc", "ffn_up"},
                             {"mlp.c_proj", "ffn_down"}});
}

}  // namespace warpfuse::gguf
