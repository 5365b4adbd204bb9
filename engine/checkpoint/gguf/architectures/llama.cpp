// The architectures that are converted as Llama is. llama.cpp's RoPE pairs neighbours in them,
// where transformers pairs the halves of a head, so the converter interleaves the queries and the
// keys.
#include <cmath>
#include <utility>

#include "checkpoint/gguf/architectures/architecture.h"

namespace warpfuse::gguf {
namespace {

void separate_halves(Translation& model, const std::string& name) {
  const int size = model.head_size();
  const int outputs = model.tensors.at(name).shape[0];
  if (size == 0 || size % 2 != 0 || outputs % size != 0) {
    model.tensors.reject(name, concat("whole heads of size ", size, ", which must be even"));
  }
  std::vector<int32_t> order(outputs);
  for (int output = 0; output < outputs; ++output) {
    const int element = output % size;
    order[output] = output - element + 2 * (element % (size / 2)) + element / (size / 2);
  }
  model.gather_outputs(name, std::move(order));
}

}  // namespace

void translate_as_llama(Translation& model, std::string_view model_type) {
  model.config["model_type"] = model_type;
  model.config["rope_parameters"] = read_rope_parameters(model, model.head_size());
  if (model.tensors.has("rope_freqs.weight")) {  // all that is kept of Llama 3's scaling
    model.rope_divisors = model.tensors.take_factors("rope_freqs.weight");
  }
  model.split_attention();
  for (const char* part : {"attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias"}) {
    for (const std::string& name : model.in_layers(part)) separate_halves(model, name);
  }
}

// Mistral and Mixtral too, whose windows the converter drops.
void translate_llama(Translation& model) {
  translate_as_llama(model, model.has_experts() ? "mixtral" : "llama");
  model.tensors.names().add({{"block_sparse_moe.gate", "ffn_gate_inp"}});
  model.tensors.names().add_experts("block_sparse_moe.experts");
}

void translate_mistral3(Translation& model) {
  const Value beta = model["attention.temperature_scale"];
  translate_as_llama(model, beta ? "ministral3" : "mistral");
  model.config["sliding_window"] = nullptr;
  if (!beta) return;
  nlohmann::json& rope = model.config["rope_parameters"];
  rope["llama_4_scaling_beta"] = beta.number();
  rope["original_max_position_embeddings"] =
      model["rope.scaling.original_context_length"].integer();
}

void translate_granite(Translation& model) {
  if (const Value has_rope = model["rope.scaling.finetuned"]; !has_rope.flag_or(true)) {
    has_rope.reject("which means no RoPE, and is not supported; use a Granite that has it");
  }
  translate_as_llama(model, model.has_experts() ? "granitemoe" : "granite");
  model.copy("embedding_scale", "embedding_multiplier");
  model.copy("residual_scale", "residual_multiplier");
  model.copy("logit_scale", "logits_scaling");
  model.config["attention_multiplier"] =
      model["attention.scale"].number_or(1 / std::sqrt(model.head_size()));
  model.tensors.names().add({{"block_sparse_moe.router.layer", "ffn_gate_inp"}});
  model.tensors.names().add_experts("block_sparse_moe.experts");
}

void translate_smollm3(Translation& model) {
  translate_as_llama(model, "smollm3");
  if (const Value rotates = model["attention.rope_pattern"]) {
    model.config["no_rope_layers"] = rotates.integers();
  }
}

}  // namespace warpfuse::gguf
