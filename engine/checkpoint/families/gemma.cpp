#include "checkpoint/families/gemma.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace warpfuse {
namespace {

constexpr std::string_view kGemmaDefaults = R"({
  "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
  "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
  "tie_word_embeddings": true, "rope_theta": 1e6, "rope_local_base_freq": 1e4})";

}  // namespace

GemmaReader::GemmaReader(const ModelConfig& file, const Module& root, std::string_view defaults,
                         bool zero_centered_gains)
    : LlamaReader(file.with_defaults(defaults), root,
                  {.defaults = kGemmaDefaults,
                   .query_key_value_bias = file["attention_bias"].value_or(false),
                   .output_bias = file["attention_bias"].value_or(false),
                   .query_key_norm = true,
                   .zero_centered_gains = zero_centered_gains,
                   .post_norms = true,
                   .activation_key = "hidden_activation"}) {}

ModelSpec GemmaReader::read_gemma_ends() const {
  ModelSpec spec = read_ends();
  spec.embedding_scale = static_cast<float>(std::sqrt(width));
  spec.rounds_embedding_scale = true;
  spec.logit_cap = static_cast<float>(read_positive(config["final_logit_softcapping"], 0));
  spec.overflows_fp16 = true;
  return spec;
}

void GemmaReader::set_layer_type(ModelSpec& spec, bool full) const {
  LayerSpec& layer = spec.layers.back();
  layer.window = full ? 0 : read_length(config["sliding_window"]);
  const auto alike = std::ranges::find_if(spec.layers, [&](const LayerSpec& other) {
    return other.window == layer.window && other.heads.head_size == layer.heads.head_size;
  });
  if (&*alike != &layer) {
    layer.rope = alike->rope;
    return;
  }
  RopeReading reading = read_layer_rope(config, layer.heads.head_size, full);
  layer.rope = static_cast<int>(spec.ropes.size());
  spec.ropes.push_back(std::move(reading.rope));
  spec.dimensions.max_positions = std::max(spec.dimensions.max_positions, reading.max_positions);
}

}  // namespace warpfuse
