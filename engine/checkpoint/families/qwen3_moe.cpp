// Qwen3 with experts in place of the MLP, in all layers or in some. Its window is for all layers.
#include <algorithm>

#include "checkpoint/families/mixture.h"

namespace warpfuse {
namespace {

constexpr std::string_view kQwen3MoeDefaults = R"({
  "max_position_embeddings": 32768, "intermediate_size": 6144, "moe_intermediate_size": 768,
  "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false})";

bool is_dense_layer(const ModelConfig& config, int index) {
  const Json step = config["decoder_sparse_step"];
  return (step && (index + 1) % read_size(step) != 0) ||
         std::ranges::any_of(config["mlp_only_layers"].items(),
                             [&](const Json& listed) { return listed.as<int>() == index; });
}

}  // namespace

void add_qwen_mixture(LayerSpec& layer, const LlamaReader& reader, int index) {
  const Module mlp = reader.body["layers"][index]["mlp"];
  if (is_dense_layer(reader.config, index)) return reader.add_mlp(layer, mlp, reader.mlp_size);
  Mixture& mixture = layer.mixture.emplace(read_router(reader, mlp["gate"], layer.mlp_norm));
  mixture.rule.renormalizes = reader.config["norm_topk_prob"].value_or(true);
  const int units = read_size(reader.config["moe_intermediate_size"]);
  mixture.experts = read_experts(mlp["experts"], {mixture.rule.experts, reader.width, units});
}

void add_qwen_mixture_and_shared_expert(LayerSpec& layer, const LlamaReader& reader, int index) {
  add_qwen_mixture(layer, reader, index);
  if (!layer.mixture) return;
  const Module mlp = reader.body["layers"][index]["mlp"];
  reader.add_mlp(layer, mlp["shared_expert"],
                 read_size(reader.config["shared_expert_intermediate_size"]));
  layer.mixture->shared_gate = mlp["shared_expert_gate"].linear(reader.width, 1);
  layer.mixture->shared_gate.quantizable = false;
}

ModelSpec read_qwen3_moe(const ModelConfig& config, const Module& root) {
  const bool attention_bias = config["attention_bias"].value_or(false);
  ModelSpec spec = read_llama_variant(config, root,
                                      {.defaults = kQwen3MoeDefaults,
                                       .query_key_value_bias = attention_bias,
                                       .output_bias = attention_bias,
                                       .query_key_norm = true,
                                       .add_mixture = add_qwen_mixture});
  if (config["use_sliding_window"].value_or(false)) {
    apply_sliding_window(spec.layers, config, /*first_sliding_layer=*/0);
  }
  return spec;
}

}  // namespace warpfuse
