#include "checkpoint/families/mixture.h"

#include <string>

namespace warpfuse {
namespace {

// transformers takes either name, and saves another than Qwen's configs have.
Json expert_count(const ModelConfig& config) {
  const bool is_local = config.states("num_local_experts") ||
                        (!config.states("num_experts") && config["num_local_experts"]);
  return config[is_local ? "num_local_experts" : "num_experts"];
}

void refuse_more_than(int limit, const Json& count) {
  if (count.value_or(0) > limit) {
    count.reject("which is not supported; use a model where it is at most ", limit);
  }
}

}  // namespace

void check_expert_counts(const ModelConfig& config) {
  refuse_more_than(kMaxExperts, expert_count(config));
  refuse_more_than(kMaxChosenExperts, config["num_experts_per_tok"]);
  refuse_more_than(kMaxChosenExperts, config["top_k_experts"]);
}

void check_llama_mixture(const ModelConfig& config) {
  check_llama(config);
  check_expert_counts(config);
}

Mixture read_router(const LlamaReader& reader, const Module& router, const Norm& norm,
                    bool has_bias, std::string_view chosen_key) {
  const int count = read_size(expert_count(reader.config));
  Mixture mixture{.rule = {.experts = count, .chosen = read_size(reader.config[chosen_key], count)},
                  .router_norm = norm,
                  .norm = norm,
                  .router = router.linear(reader.width, count, has_bias)};
  mixture.router.quantizable = false;
  return mixture;
}

std::vector<Expert> read_experts(const Module& experts, ExpertShape shape) {
  return experts[0].exists() ? read_separate_experts(experts, shape, /*has_bias=*/false)
                             : read_stacked_experts(experts, "gate_up_proj", "down_proj", shape);
}

std::vector<Expert> read_separate_experts(const Module& experts, ExpertShape shape, bool has_bias) {
  const auto [count, width, units] = shape;
  const bool numbered = experts[0]["w1"].exists();  // as in Mixtral
  std::vector<Expert> each;
  each.reserve(count);
  for (int index = 0; index < count; ++index) {
    const Module expert = experts[index];
    each.push_back({.gate = expert[numbered ? "w1" : "gate_proj"].linear(width, units, has_bias),
                    .up = expert[numbered ? "w3" : "up_proj"].linear(width, units, has_bias),
                    .down = expert[numbered ? "w2" : "down_proj"].linear(units, width, has_bias)});
  }
  return each;
}

std::vector<Expert> read_stacked_experts(const Module& parent, std::string_view gate_up,
                                         std::string_view down, ExpertShape shape) {
  const auto [count, width, units] = shape;
  const auto gates_and_ups = parent.matrices({std::string(gate_up), count, 2 * units, width});
  const auto downs = parent.matrices({std::string(down), count, width, units});
  std::vector<Expert> each;
  each.reserve(count);
  for (int index = 0; index < count; ++index) {
    each.push_back({.gate = {gates_and_ups[index].slice_rows(0, units)},
                    .up = {gates_and_ups[index].slice_rows(units, units)},
                    .down = {downs[index]}});
  }
  return each;
}

}  // namespace warpfuse
