// Sections: config.json and generation_config.json. Every tensor that the config calls for exists,
// so that no size is refused only because the weights disagree.
#include <algorithm>
#include <cmath>
#include <memory>

#include "checkpoint/families/family.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/quantized/quantized_tensors.h"
#include "input.h"
#include "scratch_folder.h"
#include "targets.h"

namespace warpfuse::fuzz {
namespace {

// Every element of every tensor is the same zero. It runs out after a few layers, as files do, and
// has no long vectors, which the loader may copy.
class AnyTensors final : public TensorSource {
 public:
  bool has_module(const std::string& /*name*/) const override { return false; }
  TensorView matrix(const std::string& name, int64_t rows, int64_t columns) override {
    require(rows > 0 && columns > 0, "a tensor's sizes are positive");
    require(std::max(rows, columns) <= INT32_MAX, "a tensor's sizes fit an int");
    if (++given_ > 96 || (rows == 1 && columns > 1 << 16))
      fail<ModelError>("the weights lack ", name);
    return {DType::kF32, zero_.data(), rows, columns, /*row_stride=*/0, /*column_stride=*/0};
  }
  TensorView bias(const std::string& name, int64_t size) override { return matrix(name, 1, size); }
  TensorView gain(const std::string& name, int64_t size) override { return matrix(name, 1, size); }

 private:
  std::array<std::byte, sizeof(float)> zero_{};
  int given_ = 0;
};

void check_rope(const Rope& rope) {
  require(std::isfinite(rope.magnitude) && std::isfinite(rope.query_beta),
          "RoPE's factors are finite");
  require(rope.pairs() > 0 && rope.query_period > 0, "RoPE's counts are positive");
  for (const float frequency : rope.inverse_frequencies) {
    require(std::isfinite(frequency), "RoPE's frequencies are finite");
  }
}

void check_attention(const ModelSpec& spec, const LayerSpec& layer) {
  const auto [heads, kv_heads, head_size, gated] = layer.heads;
  require(std::min({heads, kv_heads, head_size}) > 0, "the heads' sizes are positive");
  require(heads % kv_heads == 0, "the KV heads divide the heads");
  require(head_size % 2 == 0 && head_size <= kMaxHeadSize, "a head fits the kernels");
  require(layer.query.weight.rows() == int64_t{heads} * head_size * (gated ? 2 : 1),
          "the query holds every head");
  require(layer.window >= 0, "a window is not negative");
  require(std::isnormal(layer.attention_scale), "the scale is a normal number");
  if (layer.rope) {
    require(*layer.rope < std::ssize(spec.ropes), "a layer's RoPE exists");
    const Rope& rope = spec.ropes[*layer.rope];
    const int span = rope.span_in(head_size);
    require(span % 2 == 0 && 2 * rope.pairs() <= span && span <= head_size, "RoPE fits the head");
    require(rope.query_beta == 0 || 2 * rope.pairs() == head_size, "a scaled query rotates whole");
  }
  if (layer.cache_of) {
    const LayerSpec& source = spec.layers.at(*layer.cache_of);
    require(&source < &layer && !source.cache_of, "a shared cache is an earlier layer's own");
    require(source.heads == layer.heads && source.window == layer.window, "a shared cache fits");
  }
}

void check_delta_shape(const DeltaShape& shape) {
  require(shape.key_heads > 0 && shape.group() > 0 && shape.value_heads % shape.key_heads == 0,
          "the key heads divide the value heads");
  for (const int size : {shape.key_size, shape.value_size}) {
    require(size > 0 && size % 8 == 0 && size <= kMaxDeltaHeadSize, "a state fits the kernels");
  }
}

void check_mixture(const Mixture& mixture) {
  const RoutingRule& rule = mixture.rule;
  require(rule.chosen > 0 && rule.chosen <= std::min(rule.experts, kMaxChosenExperts) &&
              rule.experts <= kMaxExperts,
          "the routing fits the kernels");
  require(std::ssize(mixture.experts) == rule.experts, "every expert is there");
}

void check_spec(const ModelSpec& spec) {
  const Dimensions& sizes = spec.dimensions;
  require(std::min({sizes.vocab_size, sizes.hidden_size, sizes.max_positions}) > 0 &&
              !spec.layers.empty(),
          "a model's sizes are positive");
  require(std::isnormal(spec.embedding_scale), "the embedding's scale is a normal number");
  require(std::isfinite(spec.logit_cap) && spec.logit_cap >= 0, "a cap is finite and not negative");
  std::ranges::for_each(spec.ropes, check_rope);
  if (spec.long_rope) check_rope(spec.long_rope->rope);
  for (const LayerSpec& layer : spec.layers) {
    require(layer.up.weight.rows() > 0 || layer.mixture, "a layer has hidden units");
    if (layer.mixture) check_mixture(*layer.mixture);
    require(std::isnormal(layer.mlp_norm.epsilon), "an epsilon is a normal number");
    if (layer.linear_attention) {
      check_delta_shape(layer.linear_attention->rule.shape);
    } else {
      check_attention(spec, layer);
    }
  }
}

void check_defaults(const GenerationDefaults& defaults, int vocab_size) {
  std::vector<int32_t> tokens = defaults.eos_tokens;
  tokens.insert(tokens.end(), defaults.suppressed_tokens.begin(), defaults.suppressed_tokens.end());
  tokens.push_back(defaults.bos_token.value_or(0));
  for (const int32_t token : tokens) {
    require(token >= 0 && token < vocab_size, "default tokens are in the vocabulary");
  }
  require(defaults.top_k.value_or(0) >= 0, "top_k is not negative");
  for (const auto& [changes, refusal] : defaults.unsupported) {
    require(is_utf8(refusal), "a refusal is UTF-8");
    require(changes({true, true, 1}) || changes({false, true, 1}), "a refusal can apply");
  }
}

bool run_config(std::string_view input) {
  const std::filesystem::path path = write_scratch("config.json", take_section(input));
  write_scratch("generation_config.json", input);
  return accepts([&] {
    const Json config = Json::read(path);
    const Family& family = find_family(config);
    read_schemes(config, scratch_folder());
    const ModelSpec spec = read_spec(family, config, std::make_shared<AnyTensors>());
    check_spec(spec);
    const int vocab_size = spec.dimensions.vocab_size;
    check_defaults(read_generation_defaults(scratch_folder(), config, vocab_size), vocab_size);
  });
}

std::string llama_style(std::string_view type, std::string_view settings) {
  return concat(R"({"model_type":")", type,
                R"(","vocab_size":100,"hidden_size":64,"intermediate_size":96,)"
                R"("num_hidden_layers":2,"num_attention_heads":4,)",
                settings, "}");
}

std::string multimodal(std::string_view type, std::string_view text_config) {
  return concat(R"({"model_type":")", type, R"(","tie_word_embeddings":true,"text_config":)",
                text_config, "}");
}

std::vector<std::string> config_seeds() {
  return {
      R"({"model_type":"gpt2","architectures":["GPT2LMHeadModel"],"vocab_size":100,"n_embd":48,)"
      R"("n_head":3,"n_layer":2,"n_positions":64,"n_inner":null,"layer_norm_epsilon":1e-5,)"
      R"("activation_function":"gelu_new","scale_attn_weights":true,"add_cross_attention":false,)"
      R"("scale_attn_by_inverse_layer_idx":true,"bos_token_id":99,"eos_token_id":99})",
      llama_style("llama",
                  R"("num_key_value_heads":2,"head_dim":8,"attention_bias":true,"mlp_bias":true,)"
                  R"("rope_theta":5e5,"rope_scaling":{"rope_type":"llama3","factor":8.0,)"
                  R"("low_freq_factor":1,"high_freq_factor":4,)"
                  R"("original_max_position_embeddings":8192})"),
      llama_style("llama",
                  R"("hidden_act":"gelu","rms_norm_eps":1e-6,"tie_word_embeddings":true,)"
                  R"("auto_map":{"AutoModelForCausalLM":null},"is_causal":true,)"
                  R"("per_layer_config":{},"rope_interleaved":false,"quantization":null)") +
          kSeparator +
          R"({"eos_token_id":[2,7,100],"bos_token_id":1,"do_sample":true,"temperature":0.6,)"
          R"("top_k":-1,"top_p":0.9,"min_p":NaN,"repetition_penalty":1.1,"num_beams":4,)"
          R"("typical_p":0.5,"penalty_alpha":0.6,"min_length":5,"min_new_tokens":2,)"
          R"("suppress_tokens":[3],"bad_words_ids":[],"forced_bos_token_id":0})",
      llama_style("mistral", R"("sliding_window":16,"rope_scaling":{"type":"linear","factor":2},)"
                             R"("layer_types":["sliding_attention","full_attention"])"),
      llama_style("qwen2",
                  R"("use_sliding_window":true,"max_window_layers":1,)"
                  R"("max_position_embeddings":512,"rope_parameters":{"rope_type":"yarn",)"
                  R"("rope_theta":1e6,"factor":4,"beta_fast":32,"beta_slow":1,"truncate":false,)"
                  R"("mscale":1,"mscale_all_dim":0.7,"attention_factor":null,)"
                  R"("partial_rotary_factor":1.0,"attn_factor":1,"mrope_section":null})"),
      llama_style("phi3",
                  R"("sliding_window":2047,"rope_scaling":{"type":"default"},)"
                  R"("auto_map":{"AutoModelForCausalLM":"a/b--modeling_phi3.Phi3ForCausalLM"})"),
      llama_style("phi3",
                  R"("partial_rotary_factor":0.25,"original_max_position_embeddings":64,)"
                  R"("rope_scaling":{"type":"su","short_factor":[1,1.5],"long_factor":[2,40]})"),
      llama_style("granite", R"("embedding_multiplier":12,"residual_multiplier":0.22,)"
                             R"("attention_multiplier":0.01,"logits_scaling":8)"),
      multimodal(
          "mistral3",
          llama_style("ministral3", R"("num_key_value_heads":2,"rope_parameters":{"type":"yarn",)"
                                    R"("factor":16,"llama_4_scaling_beta":0.1,)"
                                    R"("original_max_position_embeddings":16384})")),
      multimodal("qwen3_5",
                 llama_style("qwen3_5_text",
                             R"("head_dim":32,"full_attention_interval":2,"linear_key_head_dim":8,)"
                             R"("linear_value_head_dim":16,"linear_num_key_heads":2,)"
                             R"("linear_num_value_heads":6,"linear_conv_kernel_dim":4,)"
                             R"("rope_parameters":{"mrope_section":[2,1,1],)"
                             R"("partial_rotary_factor":0.25})")),
      llama_style("gemma3_text",
                  R"("head_dim":16,"sliding_window_pattern":2,"query_pre_attn_scalar":168,)"
                  R"("rope_local_base_freq":1e4,"rope_scaling":{"rope_type":"linear","factor":8})"),
      llama_style("gemma4_text",
                  R"("head_dim":16,"global_head_dim":32,"num_kv_shared_layers":1,)"
                  R"("layer_types":["full_attention","full_attention"],"use_double_wide_mlp":true,)"
                  R"("hidden_size_per_layer_input":8,"vocab_size_per_layer_input":100,)"
                  R"("attention_k_eq_v":true,"num_global_key_value_heads":1)"),
      multimodal("gemma4_unified",
                 llama_style("gemma4_unified_text",
                             R"("head_dim":16,"final_logit_softcapping":30,"sliding_window":8,)"
                             R"("per_layer_config":{"1":{"head_dim":32,"num_key_value_heads":2}},)"
                             R"("rope_parameters":{"sliding_attention":{"rope_theta":1e4},)"
                             R"("full_attention":{"rope_type":"proportional","factor":2,)"
                             R"("partial_rotary_factor":0.25}})")),
      multimodal(
          "muse_glimmer",
          llama_style("muse_glimmer_text",
                      R"("head_dim":16,"layer_rope_theta":[5e5,0],"rope_theta":5e5,)"
                      R"("qk_scale_factor":3.87,"output_multiplier":0.2,"post_norm_eps":1e-8)")),
      llama_style("granitemoe", R"("num_local_experts":3,"num_experts_per_tok":2)"),
      llama_style("mixtral", R"("num_local_experts":4,"sliding_window":null)"),
      llama_style("qwen3_moe", R"("num_experts":8,"moe_intermediate_size":24,)"
                               R"("decoder_sparse_step":2,"mlp_only_layers":[0])"),
      llama_style("qwen3_next", R"("num_experts":2,"num_experts_per_tok":1,"norm_topk_prob":false,)"
                                R"("shared_expert_intermediate_size":8)"),
      llama_style("gemma4_text", R"("enable_moe_block":true,"num_experts":2,"top_k_experts":2,)"
                                 R"("moe_intermediate_size":8,"hidden_size_per_layer_input":0)"),
      llama_style("gpt_oss",
                  R"("num_key_value_heads":2,"num_local_experts":4,"swiglu_limit":7.0,)"
                  R"("swiglu_alpha":1.702,"quantization_config":{"quant_method":"mxfp4"})"),
      llama_style("smollm3", R"("no_rope_layers":[1,0],"no_rope_layer_interval":2,)"
                             R"("use_sliding_window":true,"sliding_window":8)"),
      "\xEF\xBB\xBF" +
          llama_style("qwen3",
                      R"("use_sliding_window":true,"sliding_window":null,"limit":-Infinity,)"
                      R"("top_p":{"__float__":"Infinity"},"rope_scaling":{"type":"yarn"},)"
                      R"("quantization_config":{"quant_method":"gptq","bits":4,"group_size":32})"),
  };
}

}  // namespace

const Target kConfigTarget{"config", run_config, config_seeds};

}  // namespace warpfuse::fuzz
