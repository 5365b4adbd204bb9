#include "backend/models.h"

#include <map>
#include <set>

namespace warpfuse::test {
namespace {

using enum QuantType;

struct Heads {
  int query, kv, size;
};

Sizes sized(int vocab, int hidden, int mlp, Heads heads, int layers = 2) {
  return {vocab, hidden, mlp, heads.query, heads.kv, heads.size, layers, kMaxContext};
}

Recipe small_qwen35() { return qwen35_like(sized(67, 128, 64, {2, 1, 256}), {1, 3, 128, 128}, 2); }

Recipe small_gemma4() { return gemma4_like(sized(67, 128, 64, {}), 100, {2, 1, 256}, {1, 1, 512}); }

// The last two layers read the caches of the first two, and every layer has an input of its own.
Recipe gemma4_e2b_like() {
  Recipe recipe = gemma4_like(sized(131, 64, 72, {}, 4), 100, {2, 1, 256}, {2, 1, 512});
  recipe.shared_layers = 2;
  recipe.input_size = 40;
  return recipe;
}

const std::map<std::string, Recipe>& recipes() {
  static const std::map<std::string, Recipe> all = {
      {"gpt2", gpt2_like(sized(1001, 128, 512, {2, 2, 64}))},
      {"llama", llama_like(sized(512, 256, 320, {4, 1, 64}))},
      {"hidden576", llama_like(sized(259, 576, 136, {6, 2, 32}))},
      {"qwen2", qwen2_like(sized(515, 200, 328, {12, 1, 32}), {100, 300})},
      {"qwen3", qwen3_like(sized(333, 136, 264, {4, 2, 128}))},
      {"head80",
       {.sizes = sized(301, 160, 200, {3, 1, 80}, 3),
        .ropes = 2,
        .other_biases = true,
        .windows = {7, 0, 128}}},
      // Later layers are wider than the first, and need another kernel for their heads.
      {"unevenlayers",
       {.sizes = sized(301, 136, 0, {}, 4),
        .qkv_biases = true,
        .windows = {0, 200},
        .layer_sizes = {{{2, 1, 40}, 72}, {{3, 3, 128}, 328}, {{10, 1, 24}, 130}}}},
      {"mlp16424", llama_like(sized(131, 24, 16424, {1, 1, 32}, 1))},
      {"hidden4200", llama_like(sized(67, 4200, 24, {1, 1, 32}, 1))},
      {"oddwidths",
       {.sizes = sized(67, 75, 101, {3, 3, 42}),
        .norm = NormKind::kLayer,
        .activation = Activation::kGeluErf,
        .gated = false,
        .qkv_biases = true,
        .other_biases = true}},

      // These differ from a Llama in one thing each, so that a failure says which.
      {"queryfactor", {.sizes = sized(67, 64, 72, {2, 1, 64}, 1), .query_period = 7}},
      {"partialrope",
       {.sizes = sized(67, 64, 72, {}),
        .layer_sizes = {{{2, 1, 42}, 72}, {{3, 1, 128}, 72}},
        .rotaries = {{.span = 14}, {.span = 96}}}},
      {"gatedheads", {.sizes = sized(67, 64, 72, {6, 2, 64}, 1), .output_gates = true}},
      {"largeheads",
       {.sizes = sized(67, 40, 72, {}, 3),
        .windows = {0, 0, 150},
        .layer_sizes = {{{2, 1, 256}, 72}, {{1, 1, 330}, 72}, {{1, 1, 200}, 72}}}},
      {"postnorms",
       {.sizes = sized(67, 75, 101, {2, 1, 32}), .other_biases = true, .post_norms = true}},
      {"sinks", {.sizes = sized(67, 64, 72, {6, 2, 64}), .windows = {128, 0}, .sinks = true}},
      {"deltaonly", qwen35_like(sized(67, 64, 72, {1, 1, 32}, 1), {1, 3, 128, 128}, 4)},

      {"qwen35", qwen35_like(sized(131, 128, 136, {4, 2, 256}, 3), {2, 6, 128, 128}, 3)},
      // Padded heads and states share the pool, and the last layer is recurrent.
      {"deltaodd", qwen35_like(sized(67, 75, 101, {3, 1, 32}, 5), {3, 3, 24, 40}, 2)},
      {"gemma4", gemma4_like(sized(131, 128, 136, {}), 100, {4, 2, 256}, {4, 1, 512})},
      {"gemma4e2b", gemma4_e2b_like()},
      // With the heads of Qwen3.5-27B and Gemma 4 31B, for how a GPU shares them out.
      {"qwen35manyheads", qwen35_like(sized(67, 64, 72, {24, 4, 256}), {16, 48, 128, 128}, 2)},
      {"gemma4manyheads", gemma4_like(sized(67, 64, 72, {}), 300, {32, 16, 256}, {32, 4, 512})},
  };
  return all;
}

struct QuantizedModel {
  Recipe recipe;
  WeightRecipe weights;
};

Recipe stored(Recipe recipe, const std::vector<Coding>& codings, Coding head = {},
              Coding embedding = {}) {
  recipe.codings = codings;
  recipe.embedding_coding = embedding;
  recipe.head_coding = head;
  return recipe;
}

// A name ends in the shape. The head of a model that is quantised at load is INT8.
std::map<std::string, QuantizedModel> make_quantized_models() {
  Recipe gpt2 = gpt2_like(sized(203, 128, 256, {2, 2, 64}, 1));
  gpt2.outlier_gains = true;
  const Recipe llama = llama_like(sized(128, 256, 128, {2, 1, 64}, 1));
  const Recipe qwen2 = qwen2_like(sized(83, 136, 200, {3, 1, 32}), {100, 300});
  const Recipe qwen3 = qwen3_like(sized(133, 200, 136, {2, 1, 80}, 1));
  const Recipe odd = recipes().at("oddwidths");
  const Recipe hidden600 = llama_like(sized(67, 600, 40, {1, 1, 32}, 1));
  const Recipe hidden4200 = llama_like(sized(19, 4200, 8, {1, 1, 16}, 1));
  const Recipe mlp4416 = llama_like(sized(67, 24, 4416, {1, 1, 32}, 1));
  const Recipe qwen35 = small_qwen35();
  const Recipe delta_odd = recipes().at("deltaodd");
  const Recipe gemma4 = small_gemma4();
  const Recipe e2b = recipes().at("gemma4e2b");
  const Coding floats;
  const Coding int4{{kInt4, 64}};
  const Coding int8{{kInt8, 128}};
  const Coding fp8{{kFp8, 64}};
  const Coding ordered{{kInt4, 32}, 1};
  const Coding reordered{{kInt4, 32}, 2};
  const Recipe hidden288 = llama_like(sized(67, 288, 96, {2, 1, 32}, 1));
  const Recipe tied288 = qwen3_like(hidden288.sizes);
  const Coding nvfp4{{kNvfp4, 512}};
  const Coding q4_k{{kQ4K, 256}};
  const Coding q5_k{{kQ5K, 256}};
  const Coding q6_k{{kQ6K, 256}};
  return {
      // Quantised at load.
      {"int4g32_oddwidths", {odd, {kInt4, 32}}},
      {"int4g64_gpt2", {gpt2, {kInt4, 64}}},
      {"int4g64_hidden4200", {hidden4200, {kInt4, 64}}},
      {"int4g128_llama", {llama, {kInt4, 128}}},
      {"int4g128_mlp4416", {mlp4416, {kInt4, 128}}},
      {"int8g32_qwen3", {qwen3, {kInt8, 32}}},
      {"int8g64_qwen2", {qwen2, {kInt8, 64}}},
      {"int8g128_gpt2", {gpt2, {kInt8, 128}}},
      {"fp8g64_qwen3", {qwen3, {kFp8, 64}}},
      {"fp8g128_mlp4416", {mlp4416, {kFp8, 128}}},
      {"int4g128_qwen35", {qwen35, {kInt4, 128}}},
      {"int8g32_deltaodd", {delta_odd, {kInt8, 32}}},
      {"fp8g64_qwen35", {qwen35, {kFp8, 64}}},
      {"int4g64_gemma4e2b", {e2b, {kInt4, 64}}},
      {"int8g128_gemma4", {gemma4, {kInt8, 128}}},
      {"fp8g128_gemma4", {gemma4, {kFp8, 128}}},

      // Stored codes, which are kept. The first two have stored heads too.
      {"storedint4g256_hidden600", {stored(hidden600, {{{kInt4, 256}}}, {{kInt4, 512}})}},
      {"storedfp8g512_hidden600", {stored(hidden600, {{{kFp8, 512}}}, {{kFp8, 256}})}},
      {"storedint8g512_mlp4416", {stored(mlp4416, {{{kInt8, 512}}})}},
      {"ordered_oddwidths", {stored(odd, {ordered}), {kInt4}}},
      {"ordered_mlp4416", {stored(mlp4416, {{{kInt4, 128}, 1}}, ordered)}},
      {"ordered_qwen3", {stored(qwen3, {{{kInt8, 256}, 1}})}},
      {"storedint4g64_deltaodd", {stored(delta_odd, {int4})}},  // b and a too
      {"ordered_gemma4e2b", {stored(e2b, {ordered})}},

      {"storednvfp4_hidden288",
       {stored(hidden288, {fp8, nvfp4, nvfp4, fp8, nvfp4, nvfp4, nvfp4}, nvfp4)}},

      // As in GGUF files, with stored embeddings. The last has Q4_1, Q5_1, Q2_K, Q4_0 and Q8_0.
      {"storedq4k_tied288",
       {stored(tied288, {q4_k, q4_k, q6_k, q4_k, q4_k, q4_k, q6_k}, {}, q6_k)}},
      {"storedq5k_hidden288",
       {stored(hidden288, {q5_k, q5_k, q5_k, q6_k, q4_k, q5_k, q5_k}, q6_k, q4_k)}},
      {"storedrare_hidden288",
       {stored(hidden288, {{{kQ4K, 32}}, {{kQ5K, 32}}, {{kQ2K, 256}}, {{kMxfp4, 32}}},
               {{kInt8, 32}}, {{kInt4, 32}})}},

      // A line for each layer. The first's Linears with several parts are split, and the second has
      // an unquantised one.
      {"mixed_qwen2",
       {stored(qwen2,
               {int4, int8, floats, fp8, ordered, reordered, int8,  //
                fp8, fp8, fp8, floats, int4, int4, ordered},
               int8)}},
      // With Q/K norms, and with only the queries or only the values apart.
      {"mixed_qwen3",
       {stored(qwen3_like(sized(133, 200, 136, {2, 1, 80})),
               {int8, int4, int4, int4, floats, int4, int4,  //
                int4, int4, int8, int4, fp8, floats, int4})}},
      // The channels and z differ, and b and a are unquantised. The gated queries are apart.
      {"mixed_qwen35",
       {stored(qwen35, {int4, int8, floats, floats, fp8, int4, int4, int4,  //
                        fp8, int4, int4, floats, int4, int4, int4})}},
      {"ordered_qwen35",
       {stored(qwen35, {ordered, reordered, floats, floats, ordered, ordered, ordered, ordered,  //
                        ordered, ordered, ordered, ordered, ordered, ordered, ordered})}},
      // Normed values are apart, and post-norms follow an unquantised matrix and a reordered one.
      {"mixed_gemma4",
       {stored(gemma4, {int4, int4, int8, floats, int4, int8, ordered,  //
                        int8, fp8, floats, int4, int4, int4, fp8})}},
      // Codes that become other codes, or floats.
      {"requantized_oddwidths", {stored(odd, {ordered}), {kFp8}}},
      {"dequantized_oddwidths",
       {stored(odd, {ordered, ordered, ordered, int8, fp8, int4}, int8), {kNone}}},
  };
}

const std::map<std::string, QuantizedModel>& quantized_models() {
  static const auto all = make_quantized_models();
  return all;
}

// Experts are given as how many there are, how many are chosen and their width.
const std::map<std::string, Recipe>& mixtures() {
  static const std::map<std::string, Recipe> all = {
      {"mixtral", mixtral_like(sized(67, 128, 0, {2, 1, 64}), {8, 2, 128})},
      {"qwen3moe", qwen3_moe_like(sized(67, 128, 72, {2, 1, 64}, 3), {16, 4, 64})},
      {"qwen35moe", qwen35_moe_like(sized(67, 128, 136, {2, 1, 64}), {1, 2, 32, 32}, {12, 3, 64})},
      {"gemma4moe", gemma4_moe_like(sized(67, 128, 72, {2, 1, 32}), 100, {12, 3, 64})},
      {"gptoss", gpt_oss_like(sized(67, 192, 0, {8, 1, 64}), 128, {6, 2, 64})},
      {"oddmoe", gemma4_moe_like(sized(67, 75, 101, {3, 3, 24}), 7, {5, 3, 37})},
      {"top1moe", qwen3_moe_like(sized(67, 64, 72, {1, 1, 32}), {3, 1, 24})},
      {"top16moe", mixtral_like(sized(67, 64, 0, {1, 1, 32}, 1), {16, 16, 16})},
      {"top10of512moe", mixtral_like(sized(67, 160, 0, {1, 1, 32}, 1), {512, 10, 8})},
      // The widths of Gemma 4 26B and gpt-oss, which 128 does not divide.
      {"width704moe", mixtral_like(sized(67, 64, 0, {1, 1, 32}, 1), {4, 2, 704})},
      {"hidden2880moe", gpt_oss_like(sized(19, 2880, 0, {1, 1, 16}, 1), 128, {3, 2, 32})},
  };
  return all;
}

// A name ends in the shape.
std::map<std::string, QuantizedModel> make_quantized_mixtures() {
  const auto named = [](const char* name, const std::vector<Coding>& experts = {}) {
    Recipe recipe = mixtures().at(name);
    recipe.mixture.codings = experts;
    return recipe;
  };
  const Coding int4{{kInt4, 64}};
  const Coding int8{{kInt8, 512, true}};
  const Coding mxfp4{{kMxfp4, 32}};
  return {
      // Quantised at load.
      {"int4g32_oddmoe", {named("oddmoe"), {kInt4, 32}}},
      {"int4g64_qwen35moe", {named("qwen35moe"), {kInt4, 64}}},
      {"int4g64_top10of512moe", {named("top10of512moe"), {kInt4, 64}}},
      {"int4g128_width704moe", {named("width704moe"), {kInt4, 128}}},
      {"int8g64_gemma4moe", {named("gemma4moe"), {kInt8, 64}}},
      {"int8g128_gptoss", {named("gptoss"), {kInt8, 128}}},
      {"fp8g128_qwen3moe", {named("qwen3moe"), {kFp8, 128}}},

      // Stored codes, which are kept. Only the experts have any in the first seven.
      {"storedmxfp4_gptoss", {named("gptoss", {mxfp4})}},
      {"mxfp4_int4g64_hidden2880moe", {named("hidden2880moe", {mxfp4}), {kInt4, 64}}},
      {"storedint4g32_top1moe", {named("top1moe", {{{kInt4, 32}}})}},
      {"mixed_qwen35moe", {named("qwen35moe", {int4, int4, int8})}},
      {"storednvfp4_qwen35moe", {named("qwen35moe", {{{kNvfp4, 512}}})}},
      {"storedq4k_width704moe",
       {named("width704moe", {{{kQ4K, 256}}, {{kQ4K, 256}}, {{kQ6K, 256}}})}},
      {"storedrare_width704moe",
       {named("width704moe", {{{kQ2K, 256}}, {{kQ2K, 256}}, {{kQ5K, 32}}})}},
      {"storedfp8g128_mixtral", {stored(named("mixtral", {{{kFp8, 128}}}), {{{kFp8, 128}}})}},
      // The shared expert's gate and up differ, and its down has an order of its own.
      {"mixed_oddmoe",
       {stored(named("oddmoe", {int8}), {int4, int4, int4, int4, int4, int8, {{kInt4, 32}, 1}})}},
  };
}

const std::map<std::string, QuantizedModel>& quantized_mixtures() {
  static const auto all = make_quantized_mixtures();
  return all;
}

// A name starts with the weights of decode, and has the prompts' codes next if they need a copy.
std::map<std::string, QuantizedModel> make_quantized_prompt_models() {
  const Recipe gpt2 = gpt2_like(sized(203, 136, 264, {2, 2, 64}, 1));
  const Recipe llama = llama_like(sized(128, 256, 128, {2, 1, 64}, 1));
  const Recipe qwen3 = qwen3_like(sized(133, 200, 136, {2, 1, 80}, 1));
  const Recipe odd = recipes().at("oddwidths");
  const Recipe hidden600 = llama_like(sized(67, 600, 40, {1, 1, 32}, 1));
  const Recipe mlp1100 = llama_like(sized(67, 72, 1100, {1, 1, 32}, 1));
  const Recipe qwen35 = small_qwen35();
  const Recipe gemma4 = small_gemma4();
  Recipe outliers = hidden600;
  outliers.outlier_inputs = true;
  // Both scales clip some inputs.
  const Coding fixed_fp8{.format = {kFp8, 512, true}, .declared_inputs = {kFp8, 0.005F}};
  const Coding fixed_int8{.format = {kInt8, 512, true}, .declared_inputs = {kInt8, 0.02F}};
  return {
      {"fp8_gpt2", {gpt2, {kFp8, {}, kFp8}}},
      {"fp8_llama", {llama, {kFp8, {}, kFp8}}},
      {"fp8_mlp1100", {mlp1100, {kFp8, {}, kFp8}}},
      {"int8_oddwidths", {odd, {kInt8, {}, kInt8}}},
      {"int8_qwen3", {qwen3, {kInt8, {}, kInt8}}},
      {"int8_outliers600", {outliers, {kInt8, {}, kInt8}}},
      {"fp8_qwen35", {qwen35, {kFp8, {}, kFp8}}},
      {"int8_deltaodd", {recipes().at("deltaodd"), {kInt8, {}, kInt8}}},
      {"int8_gemma4", {gemma4, {kInt8, {}, kInt8}}},
      {"int8_oddmoe", {mixtures().at("oddmoe"), {kInt8, {}, kInt8}}},

      {"int4_fp8_qwen3", {qwen3, {kInt4, 64, kFp8}}},
      {"int4_fp8_gemma4e2b", {recipes().at("gemma4e2b"), {kInt4, 64, kFp8}}},
      {"floats_int8_gpt2", {gpt2, {kNone, {}, kInt8}}},
      {"ordered_fp8_oddwidths", {stored(odd, {{{kInt4, 32}, 1}}), {{}, {}, kFp8}}},

      // Stored codes, which are kept.
      {"mixed_fp8_llama", {stored(llama, {{{kFp8, 128}}, {{kFp8, 256}}}), {{}, {}, kFp8}}},
      {"storedfp8g128_hidden600", {stored(hidden600, {{{kFp8, 128}}}), {{}, {}, kFp8}}},
      {"fixedfp8_qwen3", {stored(qwen3, {fixed_fp8}), {.prefill_type = std::nullopt}}},
      {"fixedint8_hidden600", {stored(hidden600, {fixed_int8}), {.prefill_type = std::nullopt}}},
  };
}

const std::map<std::string, QuantizedModel>& quantized_prompt_models() {
  static const auto all = make_quantized_prompt_models();
  return all;
}

QuantizedModel model_named(const std::string& name) {
  if (recipes().contains(name)) return {recipes().at(name)};
  if (mixtures().contains(name)) return {mixtures().at(name)};
  if (quantized_mixtures().contains(name)) return quantized_mixtures().at(name);
  return (quantized_models().contains(name) ? quantized_models() : quantized_prompt_models())
      .at(name);
}

template <class Model>
std::vector<std::string> names_in(const std::map<std::string, Model>& models) {
  std::vector<std::string> names;
  for (const auto& [name, model] : models) names.push_back(name);
  return names;
}

}  // namespace

std::vector<std::string> model_names() { return names_in(recipes()); }
std::vector<std::string> quantized_model_names() { return names_in(quantized_models()); }
std::vector<std::string> quantized_prompt_model_names() {
  return names_in(quantized_prompt_models());
}
std::vector<std::string> mixture_names() { return names_in(mixtures()); }
std::vector<std::string> quantized_mixture_names() { return names_in(quantized_mixtures()); }

bool is_only_for_gpus(const std::string& model) {
  static const std::set<std::string> names = {"qwen35",
                                              "qwen35manyheads",
                                              "int4g128_qwen35",
                                              "fp8g64_qwen35",
                                              "ordered_qwen35",
                                              "fp8_qwen35",
                                              "gemma4",
                                              "gemma4manyheads",
                                              "int8g128_gemma4",
                                              "fp8g128_gemma4",
                                              "int8_gemma4",
                                              "int4g64_gemma4e2b",
                                              "ordered_gemma4e2b",
                                              "hidden2880moe",
                                              "mxfp4_int4g64_hidden2880moe",
                                              "int4g64_top10of512moe",
                                              "int8g128_gptoss"};
  return names.contains(model);
}

Recipe recipe_of(const std::string& model) { return model_named(model).recipe; }
WeightRecipe weights_of(const std::string& model) { return model_named(model).weights; }

}  // namespace warpfuse::test
