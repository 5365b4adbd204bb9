// Ministral 3 and Devstral 2: Llama with queries that grow with their position.
#include "checkpoint/families/llama.h"

namespace warpfuse {
namespace {

constexpr std::string_view kMinistral3Defaults = R"({
  "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144,
  "rms_norm_eps": 1e-5})";

}  // namespace

ModelSpec read_ministral3(const ModelConfig& config, const Module& root) {
  ModelSpec spec = read_llama_variant(
      config, root, {.defaults = kMinistral3Defaults, .rope = {.scales_queries = true}});
  apply_window_to_all(spec.layers, config);
  return spec;
}

}  // namespace warpfuse
