// What the suite of all back ends leaves open: the reference itself, threads and the front door.
#include <gmock/gmock.h>

#include <cmath>
#include <deque>
#include <stdexcept>

#include "cpu/cpu_device.h"
#include "support/dequantized.h"
#include "support/driver.h"
#include "support/float64_model.h"
#include "support/random_model.h"

namespace warpfuse::test {
namespace {

using testing::HasSubstr;

constexpr Sizes kSize{.vocab_size = 37,
                      .hidden_size = 44,
                      .mlp_size = 70,
                      .heads = 4,
                      .kv_heads = 2,
                      .head_size = 18,
                      .layers = 2,
                      .max_positions = 256};
constexpr int kTokens = 200;

Recipe recurrent_recipe() { return qwen35_like(kSize, {2, 4, 24, 40}, 2); }

BackendConfig config_for(DType dtype) {
  return {.dtype = dtype, .max_context = 256, .slots = 2, .pages = 4, .max_rows = 256};
}

Answers run_prompt(const Device& device, const ModelSpec& spec, DType dtype,
                   const WeightRecipe& weights = {}) {
  Driver driver(device, spec, config_for(dtype), weights);
  driver.open(0);
  return driver.step({{0, RowKind::kPrompt, random_tokens(kTokens, kSize.vocab_size, 1)}});
}

// `truth` has the weights that `spec` should be loaded with.
void expect_float64_logits(const ModelSpec& spec, const WeightRecipe& weights,
                           const ModelSpec& truth) {
  const auto device = open_cpu_device(1, cpu::kReferenceKernels);
  const auto expected = run_in_float64(truth, random_tokens(kTokens, kSize.vocab_size, 1)).logits;
  for (const Answer& answer : run_prompt(*device, spec, DType::kF32, weights)) {
    ASSERT_THAT(std::vector<double>(answer.logits.begin(), answer.logits.end()),
                testing::Pointwise(testing::DoubleNear(5e-6), expected[answer.position]))
        << "position " << answer.position;
  }
}

TEST(CpuDevice, ReferenceMatchesAFloat64ModelThatSharesNoCodeWithIt) {
  const Recipe rarer{
      .sizes = kSize, .activation = Activation::kGeluErf, .ropes = 2, .other_biases = true};
  const Recipe partial{.sizes = kSize, .ropes = 2, .rotaries = {{.span = 10}, {12, 4}}};
  const Recipe growing{.sizes = kSize, .query_period = 30};
  const Recipe gemma4 = gemma4_like(kSize, 9, {2, 2, 18}, {2, 1, 140});
  Recipe shared = gemma4;
  shared.sizes.layers = 4;
  shared.shared_layers = 2;
  shared.input_size = 10;
  int index = 0;
  for (const Recipe& recipe :
       {gpt2_like(kSize), llama_like(kSize), qwen2_like(kSize, {9, 150}), qwen3_like(kSize), rarer,
        partial, growing, gemma4, shared, recurrent_recipe()}) {
    SCOPED_TRACE(testing::Message() << "recipe " << index++);
    const ModelSpec spec = random_model(recipe);
    expect_float64_logits(spec, {}, spec);
  }
}

TEST(CpuDevice, ReferenceMatchesFloat64OnStoredCodesKeptOrWidened) {
  const Coding ordered{{QuantType::kInt4, 32}, 1};
  const Coding int8{{QuantType::kInt8, 32}};
  const Coding fp8{{QuantType::kFp8, 64}, 1};
  const ModelSpec spec = random_model({.sizes = kSize,
                                       .codings = {ordered, ordered, ordered, int8, {}, fp8, fp8},
                                       .head_coding = int8});
  expect_float64_logits(spec, {}, spec);
  expect_float64_logits(spec, {QuantType::kNone}, spec);
}

// The float64 model keeps the final norm as it is stored, so column scales must cancel.
TEST(CpuDevice, ReferenceMatchesFloat64OnWeightsQuantisedAtLoad) {
  for (Recipe recipe : {gpt2_like(kSize), llama_like(kSize), mixtral_like(kSize, {3, 2, 20})}) {
    recipe.outlier_gains = true;
    const ModelSpec spec = random_model(recipe);
    const WeightRecipe weights{
        recipe.tied || recipe.mixture.experts > 0 ? QuantType::kInt4 : QuantType::kFp8, 64};
    const Plan plan = plan_for(spec, weights);
    std::deque<std::vector<float>> storage;
    const auto rounded = [&](const Matrix& matrix, const Encoding& encoding) {
      return view_of(storage.emplace_back(dequantized(matrix, encoding)), matrix.columns());
    };
    ModelSpec truth = spec;
    truth.token_embedding = rounded(spec.token_embedding, plan.embed().encoding);
    truth.head.weight = rounded(spec.head.weight, plan.head().encoding);
    auto stage = plan.stages.begin();
    for (LayerSpec& layer : truth.layers) {
      const auto round_parts = [&](int step, const std::vector<Projection*>& parts) {
        const Encoding& encoding = std::get<Linear>(*(stage += step)).encoding;
        for (Projection* part : parts) {
          if (part->weight) part->weight = rounded(part->weight, encoding);
        }
      };
      round_parts(1, {&layer.query, &layer.key, &layer.value});
      round_parts(2, {&layer.output});  // after Attention
      std::vector firsts{&layer.gate, &layer.up}, seconds{&layer.down};
      if (layer.mixture) {
        stage += 2;  // the router and its Route
        for (Expert& expert : layer.mixture->experts) {
          firsts.insert(firsts.end(), {&expert.gate, &expert.up});
          seconds.push_back(&expert.down);
        }
      }
      round_parts(1, firsts);
      round_parts(1, seconds);
    }
    expect_float64_logits(spec, weights, truth);
  }
}

TEST(CpuDevice, ThreadCountChangesNoBit) {
  Recipe recipe = qwen35_moe_like(kSize, recurrent_recipe().delta, {6, 2, 40});
  recipe.mixture.dense_layers = 1;
  const ModelSpec spec = random_model(recipe);
  const std::pair<DType, WeightRecipe> loads[] = {
      {DType::kF32, {}}, {DType::kF16, {}}, {DType::kBF16, {}}, {DType::kF16, {QuantType::kInt4}}};
  for (const cpu::Kernels* kernels : {&cpu::chosen_kernels(), &cpu::kReferenceKernels}) {
    for (const auto& [dtype, weights] : loads) {
      const Answers one = run_prompt(*open_cpu_device(1, *kernels), spec, dtype, weights);
      const Answers many = run_prompt(*open_cpu_device(5, *kernels), spec, dtype, weights);
      for (int row = 0; row < kTokens; ++row) {
        ASSERT_EQ(many[row].logits, one[row].logits) << name_of(dtype) << " row " << row;
      }
    }
  }
}

TEST(CpuDevice, PrecisionSetsTheSizeOfMatricesAndCache) {
  const ModelSpec spec = random_model({});
  const auto device = open_cpu_device(1);
  const MemoryUse wide = device->memory_for(make_plan(spec), config_for(DType::kF32));
  const MemoryUse narrow = device->memory_for(make_plan(spec), config_for(DType::kF16));
  EXPECT_EQ(narrow.kv_cache_bytes, 4 * kPageTokens * 2 * 2 * 32 * 2);  // 2 layers of K and V
  EXPECT_EQ(wide.kv_cache_bytes, 2 * narrow.kv_cache_bytes);
  // The layers, and an embedding and a head whose 257 rows fill 9 panels.
  const size_t weights = 2 * 64 * (128 + 64 + 3 * 128) + 2 * 64 * 288;
  EXPECT_EQ(wide.weight_bytes - narrow.weight_bytes, 2 * weights);
}

TEST(CpuDevice, AStateTakesTheFewestPagesThatTheCacheHasRoomIn) {
  const auto device = open_cpu_device(1);
  BackendConfig config = config_for(DType::kF16);
  const auto page_bytes = [&](const Recipe& recipe, int expected_pages) {
    const ModelSpec spec = random_model(recipe);
    const Plan plan = make_plan(spec);
    config.state_pages = device->state_pages(plan, config);
    EXPECT_EQ(config.state_pages, expected_pages);
    return device->memory_for(plan, config).kv_cache_bytes / config.pages;
  };
  // A block has S, padded to 64 values, and the ring.
  constexpr size_t kBlockBytes = round_up(4 * (24 * 64 + kKeptInputs * (24 + 24 + 40 + 2)), 64);
  constexpr size_t kHeadBytes = 2 * kPageTokens * (18 + 32);
  Recipe recipe = recurrent_recipe();
  recipe.sizes.kv_heads = 4;
  EXPECT_EQ(page_bytes(recipe, 2), 4 * kHeadBytes) << "three of the four blocks fit";
  recipe.sizes.kv_heads = 1;
  EXPECT_EQ(page_bytes(recipe, 4), kBlockBytes) << "not even one fits";
  recipe.attention_period = 3;
  EXPECT_EQ(page_bytes(recipe, 8), kBlockBytes) << "without a cache";
  recipe.attention_period = 1;
  EXPECT_EQ(page_bytes(recipe, 0), 2 * kHeadBytes) << "without a state";
}

TEST(CpuDevice, DescribesItself) {
  const auto device = open_cpu_device(3, cpu::kReferenceKernels);
  EXPECT_EQ(device->name(), "cpu");
  EXPECT_THAT(device->description(), HasSubstr("3 threads, reference kernels"));
  EXPECT_GT(device->free_bytes(), 0);
  EXPECT_FALSE(device->asynchronous());
}

TEST(CpuDevice, RefusesANegativeThreadCount) {
  EXPECT_THAT([] { open_cpu_device(-2); },
              testing::ThrowsMessage<std::invalid_argument>(HasSubstr("threads is -2")));
}

TEST(CpuDevice, RefusesStepsOutOfTurnOrTooLargeAndStaysUsable) {
  Driver driver(*open_cpu_device(1), random_model({}), config_for(DType::kF32));
  const Feed row{0, RowKind::kPrompt, {1}};
  driver.open(0);
  driver.open(1);
  EXPECT_THROW(driver.collect(), std::logic_error);
  EXPECT_THROW(driver.submit({row, {1, RowKind::kPrompt, std::vector<int32_t>(256)}}),
               std::logic_error);
  driver.open(0);
  for (int step = 0; step < kMaxStepsInFlight; ++step) driver.submit({row});
  EXPECT_THROW(driver.submit({row}), std::logic_error);
  EXPECT_TRUE(driver.collect()[0].result.finite);
}

}  // namespace
}  // namespace warpfuse::test
