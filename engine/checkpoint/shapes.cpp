// The real models whose shapes `random_checkpoint` borrows.
#include <array>
#include <memory>
#include <stdexcept>

#include "checkpoint/checkpoint.h"
#include "checkpoint/drafters/drafters.h"
#include "checkpoint/families/family.h"
#include "checkpoint/random_tensors.h"
#include "core/join.h"

namespace warpfuse {
namespace {

struct Shape {
  std::string_view name;
  DType dtype;
  std::string_view config;
  bool mxfp4_experts = false;
};

constexpr auto kShapes = std::to_array<Shape>({
    {"gpt2", DType::kF32, R"({
      "model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12,
      "n_positions": 1024})"},
    {"smollm2-135m", DType::kBF16, R"({
      "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
      "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
      "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
      "rope_theta": 100000})"},
    {"llama-3.2-1b", DType::kBF16, R"({
      "model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
      "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8,
      "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
      "rope_parameters": {
        "rope_type": "llama3", "rope_theta": 500000, "factor": 32, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 8192}})"},
    {"llama-3.1-8b", DType::kBF16, R"({
      "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
      "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
      "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
      "rope_parameters": {
        "rope_type": "llama3", "rope_theta": 500000, "factor": 8, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 8192}})"},
    {"llama-3.1-70b", DType::kBF16, R"({
      "model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
      "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
      "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
      "rope_parameters": {
        "rope_type": "llama3", "rope_theta": 500000, "factor": 8, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 8192}})"},
    {"qwen3-0.6b", DType::kBF16, R"({
      "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072,
      "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8,
      "head_dim": 128, "max_position_embeddings": 40960, "tie_word_embeddings": true,
      "rope_theta": 1000000})"},
    {"qwen3.5-0.8b", DType::kBF16, R"({
      "model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584,
      "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
      "linear_num_value_heads": 16, "max_position_embeddings": 262144, "tie_word_embeddings": true,
      "rope_parameters": {"rope_theta": 10000000, "mrope_section": [11, 11, 10]}})"},
    {"qwen3.5-9b", DType::kBF16, R"({
      "model_type": "qwen3_5_text", "hidden_size": 4096, "intermediate_size": 12288,
      "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
      "linear_num_value_heads": 32, "max_position_embeddings": 262144,
      "rope_parameters": {"rope_theta": 10000000, "mrope_section": [11, 11, 10]}})"},
    {"qwen3.5-27b", DType::kBF16, R"({
      "model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408,
      "num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4,
      "linear_num_value_heads": 48, "max_position_embeddings": 262144,
      "rope_parameters": {"rope_theta": 10000000, "mrope_section": [11, 11, 10]}})"},
    {"gemma-3-27b", DType::kBF16, R"({
      "model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504,
      "num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16,
      "head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024,
      "rope_scaling": {"rope_type": "linear", "factor": 8.0}})"},
    {"gemma-4-e2b", DType::kBF16, R"({
      "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144,
      "num_hidden_layers": 35, "num_attention_heads": 8, "num_key_value_heads": 1,
      "num_kv_shared_layers": 20, "use_double_wide_mlp": true, "final_logit_softcapping": 30.0,
      "layer_types": [
        "sliding_attention", "sliding_attention", "sliding_attention", "sliding_attention",
        "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention", "sliding_attention",
        "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention", "sliding_attention",
        "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention", "sliding_attention",
        "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention", "sliding_attention",
        "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention", "sliding_attention",
        "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention", "sliding_attention",
        "full_attention"]})"},
    {"gemma-4-e4b", DType::kBF16, R"({
      "model_type": "gemma4_text", "hidden_size": 2560, "intermediate_size": 10240,
      "num_hidden_layers": 42, "num_attention_heads": 8, "num_key_value_heads": 2,
      "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0})"},
    {"gemma-4-12b", DType::kBF16, R"({
      "model_type": "gemma4_unified_text", "hidden_size": 3840, "intermediate_size": 15360,
      "num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8,
      "num_global_key_value_heads": 1, "attention_k_eq_v": true, "final_logit_softcapping": 30.0})"},
    {"gemma-4-31b", DType::kBF16, R"({
      "model_type": "gemma4_text", "hidden_size": 5376, "intermediate_size": 21504,
      "num_hidden_layers": 60, "num_attention_heads": 32, "num_key_value_heads": 16,
      "num_global_key_value_heads": 4, "attention_k_eq_v": true, "hidden_size_per_layer_input": 0,
      "max_position_embeddings": 262144, "sliding_window": 1024, "final_logit_softcapping": 30.0})"},
    {"granite-3.1-1b-a400m", DType::kBF16, R"({
      "model_type": "granitemoe", "vocab_size": 49155, "hidden_size": 1024,
      "intermediate_size": 512, "num_hidden_layers": 24, "num_attention_heads": 16,
      "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8,
      "max_position_embeddings": 131072, "rope_theta": 1500000, "tie_word_embeddings": true,
      "embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.015625,
      "logits_scaling": 6.0})"},
    {"qwen3-30b-a3b", DType::kBF16, R"({
      "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48,
      "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
      "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
      "max_position_embeddings": 40960, "rope_theta": 1000000})"},
    {"qwen3.5-35b-a3b", DType::kBF16, R"({
      "model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_hidden_layers": 40,
      "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
      "max_position_embeddings": 262144,
      "rope_parameters": {"rope_theta": 10000000, "mrope_section": [11, 11, 10]}})"},
    {"gemma-4-26b-a4b", DType::kBF16, R"({
      "model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112,
      "num_hidden_layers": 30, "num_attention_heads": 16, "num_key_value_heads": 8,
      "num_global_key_value_heads": 2, "attention_k_eq_v": true, "hidden_size_per_layer_input": 0,
      "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8,
      "moe_intermediate_size": 704, "max_position_embeddings": 262144, "sliding_window": 1024,
      "final_logit_softcapping": 30.0})"},
    {"gpt-oss-20b", DType::kBF16,
     R"({"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32})",
     /*mxfp4_experts=*/true},
    {"gpt-oss-120b", DType::kBF16,
     R"({"model_type": "gpt_oss", "num_hidden_layers": 36, "num_local_experts": 128})",
     /*mxfp4_experts=*/true},
});

const Shape& find_shape(std::string_view name) {
  for (const Shape& shape : kShapes) {
    if (shape.name == name) return shape;
  }
  fail<std::invalid_argument>("shape \"", name, "\" is not known; choose one of ",
                              join(shape_names(), ", "));
}

// Random attention averages its values, which soon makes a sequence's rows alike, and then they all
// choose the same experts. An embedding that outweighs the branches keeps them apart. A tied head
// would then repeat each token, unless the final gains have random signs.
void spread_routing(ModelSpec& spec, TensorSource& tensors) {
  const int width = spec.dimensions.hidden_size;
  spec.embedding_scale *= 1024;
  spec.final_norm.gain =
      tensors.derive(tensors.bias("", width), width, /*offset=*/0, /*factor=*/50);
}

Checkpoint read_random(std::string_view config_text,
                       const std::shared_ptr<RandomTensors>& tensors) {
  const Json config = Json::parse(config_text, "a random model's config");
  const Family& family = find_family(config);
  Checkpoint checkpoint{.family = std::string(family.model_type),
                        .spec = read_spec(family, config, tensors)};
  offer_mtp_head(family, config, *tensors, checkpoint);
  return checkpoint;
}

}  // namespace

std::vector<std::string_view> shape_names() {
  std::vector<std::string_view> names;
  names.reserve(kShapes.size());
  for (const Shape& shape : kShapes) names.push_back(shape.name);
  return names;
}

std::string_view shape_config(std::string_view shape) { return find_shape(shape).config; }

Checkpoint random_checkpoint(std::string_view config_text, DType dtype, bool mxfp4_experts) {
  return read_random(config_text, std::make_shared<RandomTensors>(dtype, mxfp4_experts));
}

Checkpoint random_checkpoint(std::string_view shape) {
  const auto& [name, dtype, config, mxfp4_experts] = find_shape(shape);
  const auto tensors = std::make_shared<RandomTensors>(dtype, mxfp4_experts);
  Checkpoint checkpoint = read_random(config, tensors);
  if (checkpoint.spec.layers.front().mixture) spread_routing(checkpoint.spec, *tensors);
  return checkpoint;
}

void add_random_drafter(std::string_view shape, Checkpoint& model) {
  if (shape != "dspark") {
    model.drafter = as_draft_model(random_checkpoint(shape).spec, shape, model.spec);
    return;
  }
  // As DeepSeek's, for Qwen3-8B, at this model's width.
  const auto& [vocab_size, width, positions] = model.spec.dimensions;
  const auto depth = static_cast<int>(model.spec.layers.size());
  std::vector<int> layers(5);
  for (int index = 0; index < 5; ++index) layers[index] = 1 + index * (depth - 4) / 4;
  const std::string config = concat(
      R"({"architectures": ["Qwen3DSparkModel"], "block_size": 7, "markov_rank": 256, )",
      R"("mask_token_id": 0, "num_hidden_layers": 5, "head_dim": 128, "num_attention_heads": 32, )",
      R"("num_key_value_heads": 8, "vocab_size": )", vocab_size, R"(, "hidden_size": )", width,
      R"(, "intermediate_size": )", 3 * width, R"(, "target_layer_ids": [)", join(layers, ", "),
      "]}");
  model.drafter = read_dflash(Json::parse(config, "dspark"),
                              std::make_shared<RandomTensors>(model.spec.stored_dtype), model.spec);
}

}  // namespace warpfuse
