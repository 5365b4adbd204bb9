// The promises of model/backend.h and model/batch.h: pages, results, order and memory.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>
#include <stdexcept>

#include "backend/fixture.h"

namespace warpfuse::test {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr int32_t kSpoiltToken = 0;

// Untied, so that only the sequences that hold kSpoiltToken are harmed.
ModelSpec spoilt_model(const Recipe& recipe = {.windows = {0, 40}}) {
  ModelSpec spec = random_model(recipe);
  set_element(spec.token_embedding.floats(), kSpoiltToken, 3, kNan);
  return spec;
}

double logprob_in(const std::vector<float>& logits, int32_t token) {
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - logits[token]);
  return -std::log(total);
}

// Both kinds of row, on pages that are partly filled.
Answers converse(Driver& driver, int slot) {
  Answers answers = driver.step({generated(driver, slot, 1)});
  append(answers, driver.step({prompt(driver, slot, 20)}));
  append(answers, driver.step({generated(driver, slot, 3)}));
  append(answers, driver.step({prompt(driver, slot, 110)}));
  append(answers, driver.step({generated(driver, slot, 1)}));
  return answers;
}

class Pages : public BackendTest {};

TEST_P(Pages, ReusedPagesMayHoldNan) {
  for (const char* model : {"llama", "head80", "oddwidths", "largeheads"}) {
    Driver driver = load(spoilt_model(recipe_of(model)));
    driver.open(0);
    const Answers fresh = converse(driver, 0);
    for (const RowKind kind : {RowKind::kPrompt, RowKind::kGenerated}) {
      driver.open(0);
      const Answers spoilt =
          driver.step({{0, kind, std::vector(2 * kPageTokens, kSpoiltToken), Ask::kDraw}});
      ASSERT_FALSE(spoilt[0].result.finite) << model;
      driver.open(0);
      EXPECT_TRUE(identical(converse(driver, 0), fresh)) << model;
    }
  }
}

TEST_P(Pages, APromptMayReadAPageThatAnotherWritesInTheSameStep) {
  Driver driver = load(random_model({}));
  for (const int slot : {0, 1}) driver.open(slot);
  const Feed whole = prompt(driver, 0, kPageTokens + 20);
  driver.place(0, {5, 6});
  driver.place(1, {5, 7}, kPageTokens);
  const Answers both = driver.step(
      {whole, {1, RowKind::kPrompt, {whole.tokens.begin() + kPageTokens, whole.tokens.end()}}});
  const Answers first = of_slot(both, 0);
  EXPECT_TRUE(identical(of_slot(both, 1), {first.begin() + kPageTokens, first.end()}));
}

TEST_P(Pages, NanStaysInItsSequence) {
  Driver driver = load(spoilt_model());
  for (const RowKind kind : {RowKind::kPrompt, RowKind::kGenerated}) {
    driver.open(1);
    const Answers alone = driver.step({next_rows(driver, 1, kind, 5)});

    driver.open(
        0, {.temperature = 1, .top_k = 5, .top_p = 0.9F, .presence_penalty = 1, .logprobs = 3});
    driver.open(1);
    driver.open(2);
    const Answers answers = driver.step({{0, kind, {kSpoiltToken, 4, 5}, Ask::kDrawLogits},
                                         next_rows(driver, 1, kind, 5),
                                         {2, kind, {kSpoiltToken}, Ask::kDraw}});
    EXPECT_TRUE(identical(of_slot(answers, 1), alone));
    for (const Answer& answer : answers) {
      EXPECT_EQ(answer.result.finite, answer.slot == 1) << "slot " << answer.slot;
      EXPECT_GE(answer.result.token, 0);
      EXPECT_LT(answer.result.token, driver.vocab_size());
    }
    // A step that ran ahead of the bad news feeds on that draw.
    const Answers ahead = driver.step({{0, RowKind::kGenerated, {kSampledToken}, Ask::kDraw}});
    EXPECT_FALSE(ahead[0].result.finite);
  }
}

TEST_P(Pages, SequencesMayShareWrittenPages) {
  Driver driver = load(random_model({}));
  driver.open(0);
  driver.open(1);
  driver.place(0, {11, 3});
  driver.step({prompt(driver, 0, kPageTokens, Ask::kNothing)});
  Feed rest = prompt(driver, 0, 9);
  const Answers first = driver.step({rest});

  driver.place(1, {11, 30}, kPageTokens);
  rest.slot = 1;
  EXPECT_TRUE(identical(driver.step({rest}), first));
}

TEST_P(Pages, PoolMayExceed32BitOffsets) {
  Recipe recipe;
  recipe.sizes.heads = recipe.sizes.kv_heads = 2;
  recipe.sizes.head_size = 128;
  recipe.sizes.layers = 1;
  const ModelSpec spec = random_model(recipe);
  // A page has 2^15 elements of keys, so an offset that wraps lands on another of these pages.
  const std::vector<int32_t> pages = {1 << 16, 0, 1 << 15, 1 << 14};
  BackendConfig large = config();
  large.pages = large.committed_pages = pages[0] + 1;
  skip_unless_it_runs(device(), make_plan(spec), large);
  const size_t needed = device().memory_for(make_plan(spec), large).total();
  if (GetParam().device != "cpu" && device().free_bytes() < needed) {
    GTEST_SKIP() << "needs " << needed << " bytes of GPU memory";
  }
  const auto run = [](Driver& driver) {
    Answers answers = driver.step({prompt(driver, 0, 3 * kPageTokens + 9)});
    append(answers, driver.step({generated(driver, 0, 2)}));
    return answers;
  };

  Driver small = load(spec);
  small.open(0);
  Driver driver(device(), spec, large);
  driver.open(0);
  driver.place(0, pages);
  EXPECT_TRUE(identical(run(driver), run(small)));
}

class Steps : public BackendTest {};

TEST_P(Steps, OneNonFiniteLogitIsFlagged) {
  for (const float bad : {kNan, kInfinity, -kInfinity}) {
    for (const int place : {0, 2500, 5002}) {
      std::vector<float> logits(5003, 1);
      logits[place] = bad;
      Driver driver = load(model_with_logits(logits));
      driver.open(0);
      driver.open(1, {.temperature = 0.7F, .top_p = 0.5F}, {{place, -kInfinity}});
      for (const Answer& answer : driver.step({prompt(driver, 0, 2, Ask::kDrawLogits),
                                               generated(driver, 1, 2, Ask::kDrawLogits)})) {
        EXPECT_FALSE(answer.result.finite) << bad << " at " << place;
        EXPECT_GE(answer.result.token, 0);
        EXPECT_LT(answer.result.token, driver.vocab_size());
      }
    }
  }
}

TEST_P(Steps, TheCapComesBeforeSamplingAndHidesNoInfinity) {
  const std::vector<float> logits = {0, 0.001F, -2, 45, 50, -1e30F, 29};
  ModelSpec spec = model_with_logits(logits);
  spec.logit_cap = 30;
  Driver driver = load(spec);
  driver.open(0, {.logprobs = 0}, {{6, 6}});  // which lifts that token above the capped ones only
  driver.open(1);
  const Answers answers =
      driver.step({generated(driver, 1, 1), prompt(driver, 0, 1, Ask::kDrawLogits)});
  for (const Answer& answer : answers) {
    for (size_t token = 0; token < logits.size(); ++token)
      EXPECT_NEAR(answer.logits[token], 30 * std::tanh(logits[token] / 30.0), 2e-5) << token;
    EXPECT_NEAR(answer.result.logprob, logprob_in(answer.logits, answer.result.token), 2e-5);
    EXPECT_TRUE(answer.result.finite);
  }
  EXPECT_EQ(answers.back().result.token, 6);
  EXPECT_EQ(driver.step({generated(driver, 0, 1, Ask::kDraw)})[0].result.token, 6);

  for (const float bad : {kNan, kInfinity, -kInfinity}) {
    set_element(spec.head.bias, 0, 2, bad);
    Driver spoilt = load(spec);
    spoilt.open(0);
    EXPECT_FALSE(spoilt.step({generated(spoilt, 0, 1, Ask::kDraw)})[0].result.finite) << bad;
  }
}

TEST_P(Steps, AttentionScoresMayExceedFp16) {
  Recipe recipe;
  recipe.sizes.layers = 1;
  recipe.ropes = 0;
  recipe.qkv_biases = true;
  ModelSpec spec = random_model(recipe);
  // Every dot product is then exactly 32 × 64 × 64, and attention takes the mean of the values.
  for (const Projection* part : {&spec.layers[0].query, &spec.layers[0].key}) {
    for (int row = 0; row < part->weight.rows(); ++row) {
      set_element(part->bias, 0, row, 64);
      for (int column = 0; column < part->weight.columns(); ++column) {
        set_element(part->weight.floats(), row, column, 0);
      }
    }
  }
  Driver driver = load(spec);
  Driver reference = load_reference(spec);
  driver.open(0);
  reference.open(0);
  EXPECT_TRUE(near(converse(driver, 0), converse(reference, 0)));
}

TEST_P(Steps, LastPositionOfTheContextWorks) {
  for (const int ropes : {0, 1}) {
    Recipe recipe{.ropes = ropes};
    recipe.sizes.max_positions = kPageTokens + 1;
    const ModelSpec spec = random_model(recipe);
    Driver driver(device(), spec,
                  {.dtype = GetParam().dtype,
                   .max_context = kPageTokens + 1,
                   .slots = 1,
                   .pages = 2,
                   .max_rows = kPageTokens});
    Driver reference = load_reference(spec);
    for (const RowKind kind : {RowKind::kPrompt, RowKind::kGenerated}) {
      const auto fill = [&](Driver& each) {
        each.open(0);
        Answers answers = each.step({next_rows(each, 0, kind, kPageTokens)});
        append(answers, each.step({next_rows(each, 0, kind, 1)}));
        return answers;
      };
      EXPECT_TRUE(near(fill(driver), fill(reference)));
    }
  }
}

TEST_P(Steps, SampledTokenFeedsAStepSubmittedAhead) {
  constexpr int kSteps = 12;
  constexpr int kSequences = 3;
  Driver driver = load(random_model({}));
  const auto generate = [&](bool ahead) {
    std::vector<Feed> feeds;
    for (int slot = 0; slot < kSequences; ++slot) {
      driver.open(slot, {.temperature = 0.5F * static_cast<float>(slot),
                         .frequency_penalty = 0.5F,
                         .seed = 7,
                         .logprobs = 0});
      feeds.push_back(prompt(driver, slot, 40 * slot + 41, Ask::kDrawLogits));
    }
    driver.submit(feeds);
    Answers all;
    for (int step = 0; step < kSteps; ++step) {
      if (!ahead) append(all, driver.collect());
      feeds.clear();
      for (int slot = kSequences - 1; slot >= 0; --slot) {
        if (step % 4 == slot) continue;  // a draw must keep while its sequence sits a step out
        const int32_t token = ahead ? kSampledToken : of_slot(all, slot).back().result.token;
        feeds.push_back({slot, RowKind::kGenerated, {token}, Ask::kDrawLogits});
      }
      driver.submit(feeds);
      if (ahead) append(all, driver.collect());
    }
    append(all, driver.collect());
    return all;
  };
  EXPECT_TRUE(identical(generate(true), generate(false)));
}

TEST_P(Steps, OpenTakesEffectBetweenStepsInFlight) {
  Driver driver = load(model_with_logits(std::vector<float>{0, 3, 2, 1}));
  driver.open(0, {}, {{2, 5}});
  driver.submit({prompt(driver, 0, 100, Ask::kDraw)});
  driver.open(0, {}, {{3, 5}});
  driver.submit({prompt(driver, 0, 1, Ask::kDraw)});
  driver.open(0);
  EXPECT_EQ(driver.collect()[0].result.token, 2);
  EXPECT_EQ(driver.collect()[0].result.token, 3);
  EXPECT_EQ(driver.step({prompt(driver, 0, 1, Ask::kDraw)})[0].result.token, 1);
}

TEST_P(Steps, TargetsAreScoredOnRawLogits) {
  Driver driver = load(random_model(recipe_of("gpt2")));
  const SamplerSettings settings{.temperature = 0.3F, .top_k = 2, .repetition_penalty = 2};
  for (const int slot : {0, 1}) driver.open(slot, settings, {{1000, 9}}, {1000, 993});
  for (const Answer& answer : driver.step({prompt(driver, 0, 70), generated(driver, 1, 35)})) {
    ASSERT_EQ(answer.result.token, driver.target_at(answer.position));
    ASSERT_NEAR(answer.result.logprob, logprob_in(answer.logits, answer.result.token), 1e-5)
        << "slot " << answer.slot << " position " << answer.position;
  }
}

TEST_P(Steps, FullestBatchReportsTopLogprobsOfRawLogits) {
  Driver driver = load(random_model(recipe_of("gpt2")));
  std::vector<Feed> feeds;
  int rows_left = config().max_rows;
  for (int slot = 0; slot < kSlots; ++slot) {
    driver.open(slot,
                {.temperature = static_cast<float>(slot % 3),
                 .repetition_penalty = 3,
                 .logprobs = slot % (kMaxTopLogprobs + 1)},
                {{slot, 4}}, random_tokens(500, driver.vocab_size(), slot));
    const int rows = slot == kSlots - 1 ? rows_left : 1;
    const RowKind kind = slot % 4 == 3 ? RowKind::kPrompt : RowKind::kGenerated;
    feeds.push_back(next_rows(driver, slot, kind, rows, Ask::kDrawLogits));
    rows_left -= rows;
  }
  const Answers answers = driver.step(feeds);
  for (int slot = 0; slot < kSlots; ++slot) {
    SCOPED_TRACE(testing::Message() << "slot " << slot);
    const Answer draw = of_slot(answers, slot).back();
    ASSERT_NEAR(draw.result.logprob, logprob_in(draw.logits, draw.result.token), 1e-5);
    std::vector<int32_t> order(draw.logits.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int32_t token) { return -draw.logits[token]; });
    for (int rank = 0; rank < slot % (kMaxTopLogprobs + 1); ++rank) {
      ASSERT_EQ(draw.result.top[rank].token, order[rank]) << "rank " << rank;
      ASSERT_NEAR(draw.result.top[rank].logprob, logprob_in(draw.logits, order[rank]), 1e-5);
    }
  }
}

TEST_P(Steps, AllocateNothingOnTheHost) {
  Driver driver = load(random_model(recipe_of("qwen3")));
  const SamplerSettings settings{.temperature = 0.8F,
                                 .top_k = 50,
                                 .top_p = 0.95F,
                                 .min_p = 0.01F,
                                 .repetition_penalty = 1.1F,
                                 .logprobs = kMaxTopLogprobs};
  for (int slot = 0; slot < 3; ++slot) driver.open(slot, settings, {{1, 2}}, {3, 4});
  driver.step({prompt(driver, 0, 200, Ask::kDrawLogits), prompt(driver, 1, 3, Ask::kDraw)});
  driver.submit({{0, RowKind::kGenerated, {kSampledToken}, Ask::kDraw}});
  driver.submit({generated(driver, 1, 40), prompt(driver, 2, 5, Ask::kNothing)});
  driver.collect();
  driver.collect();
  EXPECT_EQ(driver.allocations(), 0);
}

TEST_P(Steps, TiedEmbeddingIsStoredOnce) {
  const auto weight_bytes = [&](bool tied) {
    Recipe recipe{.tied = tied};
    recipe.sizes.vocab_size = 1024;
    recipe.sizes.hidden_size = 512;
    return device().memory_for(make_plan(random_model(recipe)), config()).weight_bytes;
  };
  EXPECT_GE(weight_bytes(false), weight_bytes(true) + 1024 * 512 * size_of(GetParam().dtype));
}

TEST_P(Steps, LoadCanBeAbandonedAndKeepsNoViewOfTheModel) {
  std::optional<ModelSpec> spec = random_model({});
  BackendConfig impatient = config();
  impatient.poll = [polls = 0]() mutable {
    if (++polls == 3) throw std::domain_error("enough");
  };
  EXPECT_THROW(Driver(device(), *spec, impatient), std::domain_error);

  Driver reference = load_reference(*spec);
  Driver driver = load(*spec);
  for (const TensorView& tensor : {spec->final_norm.gain, spec->layers[0].up.weight.floats()}) {
    set_element(tensor, 0, 0, kNan);
  }
  spec.reset();
  driver.open(0);
  reference.open(0);
  EXPECT_TRUE(near(converse(driver, 0), converse(reference, 0)));
}

class QuantizedSteps : public BackendTest {};

TEST_P(QuantizedSteps, NonFiniteWeightIsFlagged) {
  for (const QuantType codes : {QuantType::kInt8, QuantType::kFp8, QuantType::kInt4}) {
    for (const float bad : {kNan, kInfinity}) {
      const ModelSpec spec = random_model({});
      set_element(spec.layers[1].down.weight.floats(), 5, 70, bad);
      Driver driver = load(spec, {codes});
      driver.open(0);
      driver.open(1);
      for (const Answer& answer : driver.step({prompt(driver, 0, 9), generated(driver, 1, 1)})) {
        EXPECT_FALSE(answer.result.finite) << bad << " in " << name_of(codes);
      }
    }
  }
}

TEST_P(QuantizedSteps, AllocateNothingOnTheHost) {
  Driver driver = load(random_model(recipe_of("mixed_qwen2")));
  driver.open(0);
  converse(driver, 0);
  EXPECT_EQ(driver.allocations(), 0);
}

TEST_P(QuantizedSteps, WeightsTakeTheirBitsAndATiedEmbeddingIsStoredOnce) {
  const Sizes size{4096, 1024, 1024, 8, 8, 128, 1, kPageTokens};
  const ModelSpec spec = random_model(qwen3_like(size));
  BackendConfig small = config();
  small.max_context = size.max_positions;
  for (const QuantType codes : {QuantType::kInt8, QuantType::kFp8, QuantType::kInt4}) {
    // Seven square matrices and the embedding, with 32 bits more for every 128 weights.
    const double bytes = 1024 * (7 * 1024 * (bits_of(codes) + 0.25) + 4096 * 8.25) / 8;
    const size_t taken = device().memory_for(plan_for(spec, {codes, 128}), small).weight_bytes;
    EXPECT_NEAR(taken / bytes, 1.02, 0.02) << name_of(codes);
  }
}

INSTANTIATE_TEST_SUITE_P(, Pages, testing::ValuesIn(targets()), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Fp8Cache, Pages, testing::ValuesIn(fp8_cache_targets()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Steps, testing::ValuesIn(targets()), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, QuantizedSteps, testing::ValuesIn(quantized_targets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfuse::test
