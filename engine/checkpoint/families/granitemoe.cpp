// Granite with experts in place of each MLP.
#include "checkpoint/families/mixture.h"

namespace warpfuse {
namespace {

void add_granite_mixture(LayerSpec& layer, const LlamaReader& reader, int index) {
  const Module block = reader.body["layers"][index]["block_sparse_moe"];
  Mixture& mixture = layer.mixture.emplace(
      read_router(reader, block.first_of({"router.layer", "router"}), layer.mlp_norm));
  const ExpertShape shape{mixture.rule.experts, reader.width, reader.mlp_size};
  mixture.experts = block["experts"].exists() ? read_experts(block["experts"], shape)
                                              : read_stacked_experts(block, "input_linear.weight",
                                                                     "output_linear.weight", shape);
}

}  // namespace

ModelSpec read_granitemoe(const ModelConfig& config, const Module& root) {
  const bool attention_bias = config["attention_bias"].value_or(false);
  ModelSpec spec =
      read_llama_variant(config, root,
                         {.defaults = R"({"num_local_experts": 8, "num_experts_per_tok": 2})",
                          .query_key_value_bias = attention_bias,
                          .output_bias = attention_bias,
                          .add_mixture = add_granite_mixture});
  scale_as_granite(spec, config, root);
  return spec;
}

}  // namespace warpfuse
