// Mixtral: Mistral with experts in place of each MLP.
#include "checkpoint/families/mixture.h"

namespace warpfuse {
namespace {

constexpr std::string_view kMixtralDefaults = R"({
  "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
  "num_local_experts": 8, "num_experts_per_tok": 2})";

void add_mixtral_mixture(LayerSpec& layer, const LlamaReader& reader, int index) {
  const Module block = reader.body["layers"][index].first_of({"block_sparse_moe", "mlp"});
  Mixture& mixture = layer.mixture.emplace(read_router(reader, block["gate"], layer.mlp_norm));
  mixture.experts =
      read_experts(block["experts"], {mixture.rule.experts, reader.width, reader.mlp_size});
}

}  // namespace

ModelSpec read_mixtral(const ModelConfig& config, const Module& root) {
  ModelSpec spec = read_llama_variant(
      config, root, {.defaults = kMixtralDefaults, .add_mixture = add_mixtral_mixture});
  apply_window_to_all(spec.layers, config);
  return spec;
}

}  // namespace warpfuse
