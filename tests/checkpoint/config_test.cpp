// config.json and generation_config.json. The Python tests compare the results with transformers.
#include <cmath>
#include <utility>

#include "core/error.h"
#include "model_folder.h"

namespace warpfuse {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;
using testing::IsEmpty;

using Refusals = std::vector<std::pair<std::string_view, std::string>>;

class Config : public ModelFolderTest {
 protected:
  std::vector<int> windows(std::string_view model_type, std::string_view settings) const {
    const ModelSpec spec =
        open_with(concat(R"("model_type": ")", model_type, "\",", settings)).spec;
    return {spec.layers[0].window, spec.layers[1].window};
  }

  std::vector<float> frequencies(std::string_view settings) const {
    return open_with(settings).spec.ropes.at(0).inverse_frequencies;
  }

  void expect_refusals(const Refusals& refusals) const {
    for (const auto& [settings, message] : refusals) {
      configure(settings);
      EXPECT_THAT(open_error(), AllOf(HasSubstr("config.json: "), HasSubstr(message))) << settings;
    }
  }
};

TEST_F(Config, AStatedHeadSizeSetsProjectionsRopeAndScale) {
  const ModelSpec spec = open_with("").spec;
  EXPECT_EQ(spec.layers[0].heads.head_size, 4);
  EXPECT_EQ(spec.layers[0].query.weight.rows(), 16);
  EXPECT_EQ(spec.layers[0].attention_scale, 0.5F);
  EXPECT_THAT(spec.ropes.at(0).inverse_frequencies, ElementsAre(1, FloatEq(0.01F)));
}

TEST_F(Config, EachFamilyTakesItsOwnOptionalTensors) {
  const auto optional_tensors = [&](std::string_view settings) {
    const ModelSpec spec = open_with(settings).spec;
    const LayerSpec& layer = spec.layers[1];
    return concat(layer.key.bias ? "qkv " : "", layer.output.bias ? "output " : "",
                  layer.down.bias ? "mlp " : "", layer.key_norm.gain ? "norms " : "");
  };
  EXPECT_EQ(optional_tensors(""), "");
  EXPECT_EQ(optional_tensors(R"("attention_bias": true)"), "qkv output ");
  EXPECT_EQ(optional_tensors(R"("mlp_bias": true)"), "mlp ");
  EXPECT_EQ(optional_tensors(R"("model_type": "mistral")"), "");
  EXPECT_EQ(optional_tensors(R"("model_type": "qwen2")"), "qkv ");
  EXPECT_EQ(optional_tensors(R"("model_type": "qwen3")"), "norms ");
}

TEST_F(Config, WindowsFollowEachFamilysRule) {
  constexpr std::string_view kFirstSlides =
      R"("use_sliding_window": true, "sliding_window": 7, "max_window_layers": 1,
         "layer_types": ["sliding_attention", "full_attention"])";
  EXPECT_THAT(windows("llama", R"("sliding_window": 7)"), ElementsAre(0, 0));
  EXPECT_THAT(windows("mistral", R"("sliding_window": 7)"), ElementsAre(7, 7));
  EXPECT_THAT(windows("mistral", R"("sliding_window": null)"), ElementsAre(0, 0));
  EXPECT_THAT(windows("mistral", R"("use_cache": true)"), ElementsAre(4096, 4096));
  EXPECT_THAT(windows("mistral", kFirstSlides), ElementsAre(7, 0));
  EXPECT_THAT(windows("smollm3", R"("use_sliding_window": true, "no_rope_layers": [0, 0])"),
              ElementsAre(0, 0));
  EXPECT_THAT(windows("smollm3", kFirstSlides), ElementsAre(7, 0));
  for (const std::string_view qwen : {"qwen2", "qwen3"}) {
    EXPECT_THAT(windows(qwen, R"("sliding_window": 7, "max_window_layers": 0)"), ElementsAre(0, 0));
    EXPECT_THAT(windows(qwen, concat(kFirstSlides, R"(, "layer_types": null)")), ElementsAre(0, 7));
    EXPECT_THAT(windows(qwen, kFirstSlides), ElementsAre(7, 0));
  }
}

TEST_F(Config, RopeKeysOutrankEachOtherAsInTransformers) {
  EXPECT_THAT(frequencies(R"("rope_theta": 16, "rope_scaling": null)"), ElementsAre(1, 0.25));
  EXPECT_THAT(frequencies(R"("rope_theta": 4, "rope_scaling": {},
                             "rope_parameters": {"rope_theta": 16})"),
              ElementsAre(1, 0.25));
}

TEST_F(Config, ScalingThatIsAddedBesideRopeParametersKeepsTheirTheta) {
  EXPECT_THAT(frequencies(R"("rope_scaling": {"type": "linear", "factor": 2},
                             "rope_parameters": {"rope_type": "default", "rope_theta": 16})"),
              ElementsAre(0.5, 0.125));
}

TEST_F(Config, NoKeyOfARopeBlockIsIgnored) {
  expect_refusals({
      {R"("rope_parameters": {"rope_theta": 16, "made_up": 1})", R"(made_up" is 1, which is not)"},
      {R"("rope_parameters": {"rope_type": "default", "factor": 4})", R"(factor" is 4, which)"},
      {R"("rope_parameters": {"rope_type": "default", "type": "yarn"})", "remove one of the two"},
      {R"("rope_scaling": {"type": "linear", "factor": 2, "attn_factor": 2})", "attn_factor"},
      {R"("rope_scaling": {"type": "yarn", "attention_factor": 1, "attn_factor": 2})", "attn_f"},
      {R"("rope_scaling": {"type": "yarn", "extrapolation_factor": 2})", "extrapolation_factor"},
      {R"("rope_scaling": {"type": "yarn", "mscale": 0.7})", "only as a pair"},
      {R"("rope_scaling": {"type": "yarn"}, "rope_parameters": {"rope_type": "llama3"})",
       R"("rope_parameters.rope_type" is "llama3"; remove one)"},
      {R"("rope_theta": 16, "rope_scaling": {"type": "yarn"}, "rope_parameters": {"rope_theta": 4})",
       R"("rope_parameters.rope_theta" is 4, but)"},
  });
  configure(R"("rope_scaling": {"type": "yarn", "rope_type": "yarn", "factor": 2, "mscale": 1,
                                "extrapolation_factor": 1, "made_up": null})");
  EXPECT_EQ(open_error(), "no error");
}

TEST_F(Config, YarnStretchesTheContext) {
  const ModelSpec spec = open_with(R"("max_position_embeddings": 1000, "rope_scaling": {
      "type": "yarn", "factor": 4, "original_max_position_embeddings": 1000})")
                             .spec;
  EXPECT_EQ(spec.dimensions.max_positions, 4000);
  EXPECT_FLOAT_EQ(spec.ropes.at(0).magnitude, 1 + 0.1F * std::log(4.0F));
}

TEST_F(Config, AMultimodalModelsEndTokensMayStandAtEitherLevel) {
  const auto eos_tokens = [&](std::string_view outer) {
    write("config.json", concat(R"({"model_type": "mistral3", "eos_token_id": )", outer, R"(,
      "text_config": {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 5, "head_dim": 4,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "eos_token_id": 3}})"));
    return open_checkpoint(folder_).generation.eos_tokens;
  };
  EXPECT_THAT(eos_tokens("null"), ElementsAre(3));
  EXPECT_THAT(eos_tokens("[1, 6]"), ElementsAre(1, 6));
}

TEST_F(Config, WhatIsNotImplementedIsRefusedByName) {
  expect_refusals({
      {R"("model_type": "gemma2")", R"("model_type" is "gemma2", which is not supported)"},
      {R"("model_type": "qwen2_moe")", "qwen3_5_text, qwen3_moe, qwen3_next, smollm3"},
      {R"("architectures": ["LlamaForSequenceClassification"])", "does not generate text"},
      {R"("quantization_config": {"quant_method": "hqq"})", R"(quant_method" is "hqq")"},
      {R"("quantization": {"bits": 4})", R"("quantization" is)"},
      {R"("auto_map": {"AutoModelForCausalLM": "a.B"})", "own code is never run"},
      {R"("auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})", "never run"},
      {R"("model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "a.B"})", "never run"},
      {R"("model_type": "phi3", "rope_scaling": {"type": "linear"})", "default or longrope"},
      {R"("model_type": "phi3", "partial_rotary_factor": 0.75)", "rotates 3 elements"},
      {R"("model_type": "mixtral", "num_local_experts": 513)", "where it is at most 512"},
      {R"("model_type": "qwen3_next", "num_experts": 513)", R"("num_experts" is 513)"},
      {R"("model_type": "granitemoe", "num_experts_per_tok": 17)", "where it is at most 16"},
      {R"("model_type": "gemma4", "text_config": {"enable_moe_block": true, "top_k_experts": 17})",
       R"("text_config.top_k_experts" is 17)"},
      {R"("model_type": "gpt_oss", "swiglu_alpha": 1)", "use a model with 1.702"},
      {R"("model_type": "gemma4_text", "use_bidirectional_attention": "all")", "use a causal"},
      {R"("model_type": "gemma3_text", "use_bidirectional_attention": true)", "use a causal"},
      {R"("model_type": "gemma4_text", "per_layer_config": {"1": {"skip": []}})",
       "only in their heads"},
      {R"("model_type": "mistral3", "text_config": {"model_type": "mistral4"})",
       R"(is "mistral4")"},
      {R"("model_type": "muse_glimmer_text", "attention_bias": true)", R"(_bias" is true)"},
      {R"("model_type": "muse_glimmer_text", "layer_rope_theta": [5e5, 0])",
       "0 or the rope_theta of 10000"},
      {R"("model_type": "qwen3_5_text", "layer_types": ["sliding_attention"])",
       "or linear_attention"},
      {R"("model_type": "qwen3_5_text", "linear_conv_kernel_dim": 2)", "use a model with 4"},
      {R"("model_type": "qwen3_5_text", "linear_key_head_dim": 256)", R"(head_dim" is 256)"},
      {R"("model_type": "qwen3_5_text", "output_gate_type": "sigmoid")", "with SiLU"},
      {R"("rope_parameters": {"mrope_section": [1, 1]})", "mrope_section"},
      {R"("rope_parameters": {"llama_4_scaling_beta": 0.1})", "llama_4_scaling_beta"},
      {R"("is_causal": false)", R"("is_causal" is false)"},
      {R"("per_layer_config": {"1": {"head_dim": 2}})", R"("per_layer_config" is)"},
      {R"("hidden_act": "relu")", R"("hidden_act" is "relu")"},
      {R"("layer_types": ["full_attention", "linear_attention"])", R"("layer_types[1]" is)"},
      {R"("head_dim": 514)", R"("head_dim" is 514)"},
      {R"("head_dim": 5)", R"("head_dim" is 5)"},
      {R"("partial_rotary_factor": 0.5)", R"("partial_rotary_factor" is 0.5)"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "rope_parameters.partial_rotary"},
      {R"("rope_interleaved": true)", R"("rope_interleaved" is true)"},
      {R"("rope_scaling": {"type": "dynamic"})", R"("rope_scaling.type" is "dynamic")"},
      {R"("rope_parameters": {"full_attention": {}})", "rope_parameters.full_attention"},
      {R"("model_type": "gpt2", "add_cross_attention": true)", R"("add_cross_attention" is)"},
      {R"("model_type": "gpt2", "activation_function": "relu")", R"("activation_function" is)"},
  });
}

TEST_F(Config, AFineTunedPhi3MayNameTheCodeOfItsBaseModel) {
  configure(R"("model_type": "phi3", "auto_map": {
      "AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"})");
  EXPECT_THAT(open_error(), HasSubstr(R"(lacks the tensor "model.layers.0.mlp.gate_up_proj)"));
}

TEST_F(Config, ImpossibleValuesAreRefusedByName) {
  expect_refusals({
      {R"("model_type": null)", R"("model_type" is null)"},
      {R"("hidden_size": "8")", R"("hidden_size" is "8", but must be a whole number)"},
      {R"("num_attention_heads": 0)", R"("num_attention_heads" is 0)"},
      {R"("num_hidden_layers": -1)", R"("num_hidden_layers" is -1)"},
      {R"("vocab_size": 2000000000)", R"("vocab_size" is 2000000000)"},
      {R"("num_key_value_heads": 3)", "must divide the 4 attention heads"},
      {R"("model_type": "gpt2", "num_attention_heads": 3)", "must divide the width of 8"},
      {R"("rms_norm_eps": NaN)", R"("rms_norm_eps" is)"},
      {R"("rope_theta": 0)", R"("rope_theta" is 0)"},
      {R"("rope_scaling": "linear")", "must be an object"},
      {R"("rope_scaling": {"type": "linear"})", R"("rope_scaling.factor" is missing)"},
      {R"("rope_scaling": {"factor": 8})", R"("rope_scaling.rope_type" is missing)"},
      {R"("rope_theta": 1e-30, "rope_scaling": {"type": "linear", "factor": 1e-30})", "not finite"},
      {R"("rope_parameters": {"rope_type": "longrope", "short_factor": [1]})",
       "each of the 2 pairs"},
      {R"("model_type": "ministral3")", R"(llama_4_scaling_beta" is missing)"},
      {R"("model_type": "granite", "residual_multiplier": 1e-30)", "a factor out of range"},
      {R"("model_type": "qwen3_5_text", "linear_num_value_heads": 24)",
       "multiple of the 16 key heads"},
      {R"("model_type": "gemma4_text", "num_kv_shared_layers": -1)", R"(shared_layers" is -1)"},
      {R"("model_type": "mixtral", "num_experts": 0)", R"("num_experts" is 0)"},
      {R"("model_type": "mixtral", "num_experts_per_tok": 9)", "is 9, but must be from 1 to 8"},
      {R"("model_type": "qwen3_moe", "decoder_sparse_step": 0)", R"(sparse_step" is 0)"},
      {R"("model_type": "mistral", "sliding_window": 0)", R"("sliding_window" is 0)"},
      {R"("model_type": "mistral", "layer_types": [])", "an entry for each of the 2 layers"},
      {R"("model_type": "muse_glimmer_text", "layer_rope_theta": [0])", "each of the 2 layers"},
      {R"("model_type": "muse_glimmer_text", "output_multiplier": 0)", R"(multiplier" is 0)"},
      {R"("model_type": "smollm3", "no_rope_layers": [1])", "an entry for each of the 2 layers"},
      {R"("model_type": "smollm3", "no_rope_layer_interval": 0)", R"(layer_interval" is 0)"},
  });
}

TEST_F(Config, SettingsThatChangeNothingAreAllowed) {
  configure(R"("architectures": ["LLaMAForCausalLM"], "quantization_config": null,
      "partial_rotary_factor": 1.0, "rope_interleaved": false, "pretraining_tp": 2,
      "attention_dropout": 0.1, "time_step_limit": [0.0, Infinity], "torch_dtype": "float16")");
  EXPECT_EQ(open_error(), "no error");
}

TEST_F(Config, TheGenerationConfigReplacesTheModelsOwnDefaults) {
  configure(R"("eos_token_id": 2, "bos_token_id": 1, "do_sample": true, "top_k": 5)");
  const GenerationDefaults own = open_checkpoint(folder_).generation;
  EXPECT_THAT(own.eos_tokens, ElementsAre(2));
  EXPECT_TRUE(own.do_sample);
  EXPECT_EQ(own.top_k, 5);

  write("generation_config.json", R"({"eos_token_id": [7, 3], "temperature": 0.5, "top_p": 0.75,
                                      "min_p": 0.25, "repetition_penalty": 1.5})");
  const GenerationDefaults replaced = open_checkpoint(folder_).generation;
  EXPECT_THAT(replaced.eos_tokens, ElementsAre(7, 3));
  EXPECT_EQ(replaced.bos_token, 1);
  EXPECT_FALSE(replaced.do_sample);
  EXPECT_EQ(replaced.top_k, std::nullopt);
  EXPECT_EQ(replaced.temperature, 0.5F);
  EXPECT_EQ(replaced.top_p, 0.75F);
  EXPECT_EQ(replaced.min_p, 0.25F);
  EXPECT_EQ(replaced.repetition_penalty, 1.5F);
}

TEST_F(Config, TokensOutsideTheVocabularyAreLeftOut) {
  const GenerationDefaults defaults =
      open_with(R"("eos_token_id": [11, 50256], "bos_token_id": -1, "top_k": -1)").generation;
  EXPECT_THAT(defaults.eos_tokens, IsEmpty());
  EXPECT_EQ(defaults.bos_token, std::nullopt);
  EXPECT_EQ(defaults.top_k, 0);
}

TEST_F(Config, OtherWaysOfDecodingCountOnlyWhereTheyChangeTheOutput) {
  const auto changes = [&](std::string_view setting, const Decoding& decoding) {
    write("generation_config.json", concat('{', setting, '}'));
    const auto unsupported = open_checkpoint(folder_).generation.unsupported;
    return !unsupported.empty() && unsupported.front().changes(decoding);
  };
  EXPECT_TRUE(changes(R"("num_beams": 4)", {}));
  EXPECT_FALSE(changes(R"("num_beams": 1)", {}));
  EXPECT_TRUE(changes(R"("begin_suppress_tokens": [1])", {}));
  EXPECT_FALSE(changes(R"("begin_suppress_tokens": [], "bad_words_ids": null)", {}));
  EXPECT_TRUE(changes(R"("token_healing": true)", {}));
  EXPECT_FALSE(changes(R"("token_healing": false)", {}));
  EXPECT_TRUE(changes(R"("typical_p": 0.9)", {.samples = true}));
  EXPECT_FALSE(changes(R"("typical_p": 0.9)", {.samples = false}));
  EXPECT_TRUE(changes(R"("penalty_alpha": 0.6)", {.samples = false}));
  EXPECT_FALSE(changes(R"("penalty_alpha": 0.6)", {.samples = true}));
  EXPECT_TRUE(changes(R"("forced_bos_token_id": 0)", {.prompt_size = 1}));
  EXPECT_FALSE(changes(R"("forced_bos_token_id": 0)", {.prompt_size = 2}));
  EXPECT_TRUE(changes(R"("min_length": 5)", {.stops_at_eos = true, .prompt_size = 4}));
  EXPECT_FALSE(changes(R"("min_length": 5)", {.stops_at_eos = true, .prompt_size = 5}));
  EXPECT_FALSE(changes(R"("min_length": 5)", {.stops_at_eos = false, .prompt_size = 4}));
}

TEST_F(Config, AGenerationSettingOfTheWrongTypeIsNamed) {
  write("generation_config.json", R"({"eos_token_id": "</s>"})");
  EXPECT_THAT(open_error(), HasSubstr(R"(generation_config.json: "eos_token_id" is "</s>")"));
}

}  // namespace
}  // namespace warpfuse
