// The random models of `bench --shape`.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "checkpoint/checkpoint.h"
#include "checkpoint/module.h"
#include "cpu/cpu_device.h"
#include "support/driver.h"

namespace warpfuse {
namespace {

using testing::HasSubstr;

// Every tensor once, so without a tied head.
std::vector<Matrix> tensors_of(const ModelSpec& spec) {
  std::vector<Matrix> views = {spec.token_embedding, spec.position_embedding, spec.final_norm.gain,
                               spec.final_norm.bias};
  if (!spec.head.weight.same_view(spec.token_embedding)) views.push_back(spec.head.weight);
  const auto add_gains = [&](const auto&... norms) {
    (views.insert(views.end(), {norms.gain, norms.bias}), ...);
  };
  const auto add_weights = [&](const auto&... parts) {
    (views.insert(views.end(), {parts.weight, parts.bias}), ...);
  };
  for (const LayerSpec& layer : spec.layers) {
    add_gains(layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm,
              layer.attention_post_norm, layer.mlp_post_norm);
    add_weights(layer.query, layer.key, layer.output, layer.gate, layer.up, layer.down);
    if (layer.value.weight.floats().data != layer.key.weight.floats().data)
      add_weights(layer.value);
    if (const auto& linear = layer.linear_attention) {
      const DeltaRule& rule = linear->rule;
      views.insert(views.end(), {rule.convolution, rule.a_log, rule.dt_bias, rule.norm.gain});
      add_weights(linear->channels, linear->z, linear->b, linear->a);
    }
    if (const auto& input = layer.input) {
      views.push_back(input->embedding);
      add_weights(input->projection, input->gate, input->output);
      add_gains(input->output_norm);
      if (&layer == &spec.layers.front()) add_gains(input->norm);
    }
    views.emplace_back(layer.sinks);
    if (const auto& mixture = layer.mixture) {
      views.emplace_back(mixture->rule.scales);
      add_weights(mixture->router, mixture->shared_gate);
      for (const auto& [gate, up, down] : mixture->experts) add_weights(gate, up, down);
      if (mixture->routed_norm) {
        add_gains(mixture->router_norm, mixture->norm, mixture->routed_norm, mixture->shared_norm);
      }
    }
  }
  std::erase_if(views, [](const Matrix& view) { return !view; });
  return views;
}

TEST(RandomCheckpoint, HasAsManyParametersAsTheRealModelAndNoTensorTwice) {
  const std::map<std::string_view, int64_t> published = {
      {"gpt2", 124'439'808},
      {"smollm2-135m", 134'515'008},
      {"llama-3.2-1b", 1'235'814'400},
      {"llama-3.1-8b", 8'030'261'248},
      {"llama-3.1-70b", 70'553'706'496},
      {"qwen3-0.6b", 596'049'920},
      {"qwen3.5-0.8b", 752'393'024},
      {"qwen3.5-9b", 8'953'803'264},
      {"qwen3.5-27b", 26'895'998'464},
      {"gemma-3-27b", 27'009'346'304},
      {"gemma-4-e2b", 4'628'569'344},
      {"gemma-4-e4b", 7'463'013'376},
      {"gemma-4-12b", 11'907'350'272},
      {"gemma-4-31b", 30'697'345'280},
      {"granite-3.1-1b-a400m", 1'334'628'352},
      {"qwen3-30b-a3b", 30'532'122'624},
      {"qwen3.5-35b-a3b", 34'660'610'688},
      {"gemma-4-26b-a4b", 25'233'141'760},
      {"gpt-oss-20b", 20'914'757'184},
      {"gpt-oss-120b", 116'829'156'672},
  };
  ASSERT_EQ(shape_names().size(), published.size());
  for (const std::string_view name : shape_names()) {
    const ModelSpec spec = random_checkpoint(name).spec;
    int64_t parameters = 0;
    std::set<const std::byte*> addresses;
    for (const Matrix& tensor : tensors_of(spec)) {
      parameters += int64_t{tensor.rows()} * tensor.columns();
      const TensorView& view = tensor.floats();
      if (!view) continue;
      EXPECT_TRUE(addresses.insert(view.data).second) << name;
      EXPECT_TRUE(std::isfinite(view.at(view.rows - 1, view.columns - 1))) << name;
    }
    EXPECT_EQ(parameters, published.at(name)) << name;
    EXPECT_EQ(spec.stored_dtype, name == "gpt2" ? DType::kF32 : DType::kBF16) << name;
  }
}

TEST(RandomCheckpoint, ValuesAreNormalAndRepeat) {
  const ModelSpec spec = random_checkpoint("llama-3.1-8b").spec;
  const ModelSpec again = random_checkpoint("llama-3.1-8b").spec;
  for (const auto& [view, mean] : {std::pair{spec.layers[3].down.weight.floats(), 0.0},
                                   std::pair{spec.final_norm.gain, 1.0}}) {
    double sum = 0;
    double squares = 0;
    for (int64_t column = 0; column < view.columns; ++column) {
      const double deviation = view.at(0, column) - mean;
      sum += deviation;
      squares += deviation * deviation;
    }
    EXPECT_NEAR(sum / view.columns, 0, 0.002);
    EXPECT_NEAR(std::sqrt(squares / view.columns), 0.02, 0.002);
  }
  EXPECT_EQ(spec.layers[3].up.weight.floats().at(5, 6),
            again.layers[3].up.weight.floats().at(5, 6));
  EXPECT_NE(spec.layers[3].up.weight.floats().at(5, 6), spec.layers[4].up.weight.floats().at(5, 6));
}

TEST(RandomCheckpoint, AnUnknownShapeListsTheKnownOnes) {
  EXPECT_THAT([] { random_checkpoint("llama"); },
              testing::ThrowsMessage<std::invalid_argument>(HasSubstr("llama-3.1-8b")));
}

TEST(RandomCheckpoint, GptOssHasExpertsInMxfp4ThatAreNormalAndDiffer) {
  const ModelSpec spec = random_checkpoint("gpt-oss-20b").spec;
  std::set<std::vector<float>> rows;
  for (const Expert& expert : spec.layers.back().mixture->experts) {
    for (const Projection* part : {&expert.gate, &expert.up, &expert.down}) {
      EXPECT_EQ(part->weight.format(), (WeightFormat{QuantType::kMxfp4, 32}));
      std::vector<float> row(part->weight.columns());
      part->weight.slice_rows(7, 1).read_floats(row.data());
      EXPECT_NEAR(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / row.size(),
                  0.023 * 0.023, 1e-4);
      EXPECT_TRUE(rows.insert(row).second);
    }
  }
}

constexpr int kFewTokens = 2048;
constexpr int kRoutedRows = 32;
constexpr int kShapePrompt = 64;

// A shape's first layers, each with two of its experts, and the first rows of its vocabulary.
ModelSpec cut_down(ModelSpec spec, int layers) {
  spec.layers.resize(layers);
  for (LayerSpec& layer : spec.layers) {
    Mixture& mixture = *layer.mixture;
    mixture.rule.experts = mixture.rule.chosen = 2;
    mixture.experts.resize(2);
    mixture.router = slice_outputs(mixture.router, 0, 2);
  }
  spec.dimensions.vocab_size = kFewTokens;
  spec.token_embedding = spec.token_embedding.slice_rows(0, kFewTokens);
  spec.head = slice_outputs(spec.head, 0, kFewTokens);
  return spec;
}

// Neighbouring rows of a random embedding overlap.
std::vector<int32_t> distant_tokens() {
  std::vector<int32_t> tokens(kRoutedRows);
  for (int row = 0; row < kRoutedRows; ++row) tokens[row] = row * (kFewTokens / kRoutedRows);
  return tokens;
}

test::Driver after_a_prompt(const ModelSpec& spec) {
  test::Driver driver(*open_cpu_device(1), spec,
                      {.dtype = DType::kBF16,
                       .max_context = kPageTokens,
                       .slots = 1,
                       .pages = 1,
                       .committed_pages = 1,
                       .max_rows = kShapePrompt});
  std::vector<int32_t> prompt(kShapePrompt);
  for (uint64_t index = 0; int32_t& token : prompt) token = mix_bits(index++) % kFewTokens;
  driver.open(0);
  driver.step({{.tokens = prompt, .ask = test::Ask::kNothing}});
  return driver;
}

TEST(RandomCheckpoint, ConsecutiveRowsSpreadOverTheExperts) {
  const ModelSpec whole = random_checkpoint("qwen3-30b-a3b").spec;
  const Mixture& next = *whole.layers[1].mixture;
  ModelSpec spec = cut_down(whole, 1);
  // The next layer's router stands in for the head, so that its logits show.
  std::vector<int32_t> rows(kFewTokens);
  std::iota(rows.begin(), rows.begin() + next.rule.experts, 0);
  spec.final_norm = next.router_norm;
  spec.head = {next.router.weight.gather_rows(rows)};

  const std::vector<int32_t> tokens = distant_tokens();
  std::set<int> reached;
  for (const test::Answer& row : after_a_prompt(spec).step({{.tokens = tokens}})) {
    std::vector<int> ranks(rows.begin(), rows.begin() + next.rule.experts);
    std::ranges::sort(ranks, std::greater(), [&](int expert) { return row.logits[expert]; });
    reached.insert(ranks.begin(), ranks.begin() + next.rule.chosen);
  }
  EXPECT_NEAR(reached.size(), 112, 10);  // 128 × (1 - (1 - 8 / 128)³²), and three deviations
}

TEST(RandomCheckpoint, ATiedHeadDoesNotRepeatEachToken) {
  const ModelSpec spec = cut_down(random_checkpoint("granite-3.1-1b-a400m").spec, 1);
  const std::vector<int32_t> tokens = distant_tokens();
  int repeats = 0;
  for (const test::Answer& row : after_a_prompt(spec).step({{.tokens = tokens}})) {
    const auto best = std::ranges::max_element(row.logits) - row.logits.begin();
    repeats += best == tokens[row.position - kShapePrompt] ? 1 : 0;
  }
  EXPECT_LE(repeats, kRoutedRows / 4);
}

}  // namespace
}  // namespace warpfuse
