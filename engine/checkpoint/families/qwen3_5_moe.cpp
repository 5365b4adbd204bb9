// Qwen3.5 with experts in place of each MLP, beside a shared one that has a gate.
#include "checkpoint/families/mixture.h"
#include "checkpoint/families/qwen3_5.h"

namespace warpfuse {
namespace {

constexpr std::string_view kQwen35MoeDefaults = R"({
  "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
  "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})";

}  // namespace

void check_qwen3_5_moe(const ModelConfig& config) {
  check_qwen3_5(config);
  check_expert_counts(config);
}

ModelSpec read_qwen3_5_moe(const ModelConfig& config, const Module& root) {
  return read_qwen3_5_variant(config.with_defaults(kQwen35MoeDefaults), root,
                              add_qwen_mixture_and_shared_expert, read_separate_delta_inputs);
}

DrafterSpec read_qwen3_5_moe_mtp(const ModelConfig& config, const Module& mtp) {
  return read_qwen3_5_variant_mtp(config.with_defaults(kQwen35MoeDefaults), mtp,
                                  add_qwen_mixture_and_shared_expert);
}

}  // namespace warpfuse
