// Qwen2 and Qwen3, whose tensors the converter only renames.
#include "checkpoint/gguf/architectures/architecture.h"

namespace warpfuse::gguf {

void translate_qwen2(Translation& model) {
  model.config["model_type"] = "qwen2";
  model.config["rope_parameters"] = read_rope_parameters(model, model.head_size());
  model.split_attention();
}

void translate_qwen3(Translation& model) {
  translate_qwen2(model);
  model.config["model_type"] = model.has_experts() ? "qwen3_moe" : "qwen3";
}

}  // namespace warpfuse::gguf
