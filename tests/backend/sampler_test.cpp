// The Sample stage, on models whose logits are chosen.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <random>

#include "backend/fixture.h"
#include "backend/sampling_oracle.h"

namespace warpfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using Tokens = std::vector<int32_t>;

constexpr int kLargeVocabulary = 128256;

// "flat" is nearly uniform, "peaked" is like a real model's and "tied" has only four values.
std::vector<float> make_logits(const std::string& shape, int vocab_size) {
  std::mt19937 random(vocab_size);
  std::vector<float> logits(vocab_size);
  for (float& logit : logits) {
    const float uniform = static_cast<float>((random() >> 8) + 1) * 0x1p-24F;
    if (shape == "flat") logit = uniform - 0.5F;
    if (shape == "peaked") logit = -100 - 1.1F * std::log(uniform);
    if (shape == "tied") logit = std::floor(uniform * 3.3F) - 1;
  }
  return logits;
}

const std::map<std::string, SamplerSettings> kFilters = {
    {"temperature", {.temperature = 1.3F}},
    {"top_k", {.temperature = 1, .top_k = 3}},
    {"top_p", {.temperature = 0.8F, .top_p = 0.95F}},
    {"min_p", {.temperature = 0.9F, .min_p = 0.4F}},
    {"all", {.temperature = 1.1F, .top_k = 700, .top_p = 0.71F, .min_p = 0.02F}},
};

// Each step draws once for each of the first slots, which then feed on their draws.
Answers draw(Driver& driver, int slots, int steps) {
  Answers answers;
  for (int step = 0; step < steps; ++step) {
    std::vector<Feed> feeds;
    for (int slot = 0; slot < slots; ++slot) {
      feeds.push_back(step == 0 ? Feed{slot, RowKind::kPrompt, {0}, Ask::kDraw}
                                : Feed{slot, RowKind::kGenerated, {kSampledToken}, Ask::kDraw});
    }
    append(answers, driver.step(feeds));
  }
  return answers;
}

Tokens tokens_of(const Answers& answers) {
  Tokens tokens;
  for (const Answer& answer : answers) tokens.push_back(answer.result.token);
  return tokens;
}

class Sampler : public BackendTest {
 protected:
  Tokens generate(const std::vector<float>& logits, int steps, const SamplerSettings& settings,
                  const std::vector<TokenBias>& biases = {}, const Tokens& prompt = {}) const {
    Driver driver = load(model_with_logits(logits));
    driver.open(0, settings, biases, prompt);
    return tokens_of(draw(driver, 1, steps));
  }

  void expect_right_distribution(int vocab_size, int steps) const {
    constexpr int kSequences = 32;
    uint64_t seed = 0;
    for (const char* shape : {"flat", "peaked", "tied"}) {
      const std::vector<float> logits = make_logits(shape, vocab_size);
      Driver driver = load(model_with_logits(logits));
      for (auto [filter, settings] : kFilters) {
        for (int slot = 0; slot < kSequences; ++slot) {
          settings.seed = seed++;
          driver.open(slot, settings);
        }
        EXPECT_TRUE(
            follow(tokens_of(draw(driver, kSequences, steps)), chances_of(logits, settings)))
            << filter << " on " << vocab_size << " " << shape << " logits";
      }
    }
  }
};

TEST_P(Sampler, PassesChiSquareOnSmallVocabularies) {
  expect_right_distribution(5, 100);
  expect_right_distribution(1001, 100);
}

TEST_P(Sampler, PassesChiSquareOnALargeVocabulary) {
  expect_right_distribution(kLargeVocabulary, 3);
}

// No number of draws would show a cut that is one token out among so many.
TEST_P(Sampler, CutsAtTheExactTokenOfALargeVocabulary) {
  const std::vector<float> logits = make_logits("flat", kLargeVocabulary);
  const std::vector<Chance> ranked = chances_of(logits, {.temperature = 0.8F});
  Driver driver = load(model_with_logits(logits));
  for (const int kept : {50, 70001, 121000}) {
    const int32_t last = ranked[kept - 1].token;
    const int32_t next = ranked[kept].token;
    ASSERT_GT(logits[last] - logits[next], 1e-6);
    double mass = -ranked[kept - 1].probability / 2;
    for (int rank = 0; rank < kept; ++rank) mass += ranked[rank].probability;
    const double ratio =
        (ranked[kept - 1].probability + ranked[kept].probability) / 2 / ranked[0].probability;
    const uint64_t seeds[] = {seed_favouring(last, logits, 0.8F),
                              seed_favouring(next, logits, 0.8F)};

    for (SamplerSettings settings :
         {SamplerSettings{.top_k = kept}, SamplerSettings{.top_p = static_cast<float>(mass)},
          SamplerSettings{.min_p = static_cast<float>(ratio)}}) {
      settings.temperature = 0.8F;
      for (const int slot : {0, 1}) {
        settings.seed = seeds[slot];
        driver.open(slot, settings);
      }
      EXPECT_THAT(tokens_of(draw(driver, 2, 1)), ElementsAre(last, testing::Ne(next)))
          << "keeping " << kept << " with top_k " << settings.top_k << ", top_p " << settings.top_p
          << ", min_p " << settings.min_p;
    }
  }
}

TEST_P(Sampler, DrawsWhatTheReferenceDraws) {
  for (const int vocab_size : {5, 33, 4097, 50257}) {
    for (const char* shape : {"flat", "peaked", "tied"}) {
      const ModelSpec spec = model_with_logits(make_logits(shape, vocab_size));
      const auto run = [&](Driver driver) {
        int slot = 0;
        for (auto [filter, settings] : kFilters) {
          settings.seed = ~uint64_t{0} - slot;
          driver.open(slot++, settings);
          settings.repetition_penalty = 1.01F;
          settings.presence_penalty = 0.25F;
          settings.frequency_penalty = -0.5F;
          driver.open(slot++, settings, {{1, 0.75F}, {2, -kInfinity}, {vocab_size - 1, 3}},
                      random_tokens(std::min(vocab_size / 2, 1000), vocab_size, 3));
        }
        return tokens_of(draw(driver, slot, vocab_size > 5000 ? 2 : 12));
      };
      EXPECT_EQ(run(load(spec)), run(load_reference(spec))) << vocab_size << " " << shape;
    }
  }
}

TEST_P(Sampler, ExtremeSettingsInOneBatchActAsAlone) {
  constexpr float kTiny = std::numeric_limits<float>::min();
  const std::vector<float> logits = make_logits("peaked", 3001);
  const auto best = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  const std::vector<SamplerSettings> greedy = {
      {.temperature = 0, .top_k = 9, .top_p = 0.5F},
      {.temperature = kTiny},
      {.temperature = 1e-6F, .top_p = 0.9F},
      {.temperature = 1, .top_p = kTiny},
      {.temperature = 1, .top_p = 0},
      {.temperature = 50, .top_k = 1},
      {.temperature = 1, .min_p = 1},
  };
  const std::vector<SamplerSettings> unfiltered = {
      {.temperature = 2, .top_k = 0},
      {.temperature = 2, .top_k = 3001},
      {.temperature = 2, .top_k = std::numeric_limits<int>::max()},
      {.temperature = 2, .top_p = 0x1.fffffep-1F, .min_p = kTiny},
  };
  Driver driver = load(model_with_logits(logits));
  driver.open(0, unfiltered[0]);
  const Tokens alone = tokens_of(draw(driver, 1, 8));
  EXPECT_THAT(alone, testing::Contains(testing::Ne(best)));

  int slots = 0;
  for (const SamplerSettings& settings : greedy) driver.open(slots++, settings);
  for (const SamplerSettings& settings : unfiltered) driver.open(slots++, settings);
  const Answers answers = draw(driver, slots, 8);
  for (int slot = 0; slot < slots; ++slot) {
    EXPECT_EQ(tokens_of(of_slot(answers, slot)),
              slot < std::ssize(greedy) ? Tokens(8, best) : alone)
        << "slot " << slot;
  }
}

TEST_P(Sampler, HugeTemperatureDrawsEvenlyAmongTheKept) {
  const std::vector<float> logits = make_logits("peaked", 40);
  const SamplerSettings settings{.temperature = 1e30F, .top_k = 10};
  EXPECT_TRUE(follow(generate(logits, 300, settings), chances_of(logits, settings)));
}

TEST_P(Sampler, SeedGivesTheSameDrawsAloneBatchedOrResumed) {
  Driver driver = load(random_model({}));
  SamplerSettings settings{.temperature = 1, .top_p = 0.9F, .seed = 42, .logprobs = 0};
  driver.open(0, settings);
  const Answers alone = draw(driver, 1, 12);

  for (int slot = 0; slot < 35; ++slot) {
    settings.seed = 9 + slot;
    driver.open(slot, settings);
  }
  const Answers batched = draw(driver, 35, 12);
  EXPECT_TRUE(identical(of_slot(batched, 33), alone));
  EXPECT_NE(tokens_of(of_slot(batched, 34)), tokens_of(alone));

  // After a preemption the rows are fed again, in another slot, each as the kind that it was.
  const Tokens tokens = tokens_of(alone);
  settings.seed = 42;
  driver.open(7, settings);
  driver.step({{7, RowKind::kPrompt, {0}, Ask::kNothing}});
  EXPECT_TRUE(identical(
      driver.step({{7, RowKind::kGenerated, {tokens.begin(), tokens.end() - 1}, Ask::kDraw}}),
      {alone.back()}));
}

TEST_P(Sampler, LowestIdWinsATie) {
  std::vector<float> logits(70000, -1);
  logits[40001] = -0.0F;
  logits[40002] = logits[69999] = 0;
  Driver driver = load(model_with_logits(logits));
  driver.open(0, {.logprobs = 5});
  const RowResult result = draw(driver, 1, 1)[0].result;
  EXPECT_EQ(result.token, 40001);
  Tokens top;
  for (const TokenLogprob& entry : std::span(result.top, 5)) top.push_back(entry.token);
  EXPECT_THAT(top, ElementsAre(40001, 40002, 69999, 0, 1));
}

TEST_P(Sampler, TopLogprobsStopAtASmallVocabulary) {
  Driver driver =
      load(model_with_logits(std::vector{std::log(0.2F), std::log(0.5F), std::log(0.3F)}));
  driver.open(0, {.logprobs = kMaxTopLogprobs});
  const RowResult result = draw(driver, 1, 1)[0].result;
  const auto is = [](int32_t token, float probability) {
    return testing::FieldsAre(token, testing::FloatNear(std::log(probability), 1e-5F));
  };
  EXPECT_THAT(std::vector(result.top, result.top + 3),
              ElementsAre(is(1, 0.5F), is(2, 0.3F), is(0, 0.2F)));
}

TEST_P(Sampler, RepetitionPenaltyLowersEitherSignOnce) {
  const SamplerSettings settings{.repetition_penalty = 2};
  // 4 falls to 2, however often it is seen, and so stays above 3 / 2 and 1.9.
  EXPECT_THAT(generate({4, 3, 1.9F}, 5, settings), ElementsAre(0, 1, 0, 0, 0));
  EXPECT_THAT(generate({-1, -1.5F, -2.1F}, 5, settings), ElementsAre(0, 1, 0, 0, 0));
  EXPECT_THAT(generate({4, 3, 1.9F}, 3, settings, {}, Tokens(50, 0)), ElementsAre(1, 0, 0));
}

TEST_P(Sampler, PresenceAndFrequencyPenaltiesCountOnlyDraws) {
  EXPECT_THAT(generate({3, 2.5F, 1}, 4, {.presence_penalty = 1}, {}, {0, 0}),
              ElementsAre(0, 1, 0, 0));
  EXPECT_THAT(generate({3, 1.5F, 0.25F}, 7, {.frequency_penalty = 1}, {}, {0, 0}),
              ElementsAre(0, 0, 1, 0, 1, 2, 0));
}

TEST_P(Sampler, BiasComesBeforeThePenaltiesAndRepetitionBeforePresence) {
  // (-1 + 5) / 2 is below 2.5, and -1 × 2 + 5 is above it.
  EXPECT_THAT(generate({-1, 2.5F}, 1, {.repetition_penalty = 2}, {{0, 5}}, {0}), ElementsAre(1));
  // 8 / 2 - 2 is below 2.5, and (8 - 2) / 2 is above it.
  EXPECT_THAT(generate({8, 2.5F}, 2, {.repetition_penalty = 2, .presence_penalty = 2}),
              ElementsAre(0, 1));
}

TEST_P(Sampler, BannedTokensAreNeverDrawn) {
  // As the rows of an embedding beyond the tokenizer's ids might be, with the best logits.
  std::vector<float> logits(300, 9);
  std::vector<TokenBias> biases;
  for (int32_t token = 3; token < 300; ++token) biases.push_back({token, -kInfinity});
  logits[0] = logits[1] = logits[2] = -20;
  for (const SamplerSettings& settings : {SamplerSettings{},
                                          {.temperature = 1e30F},
                                          {.temperature = 1, .top_k = 10, .top_p = 0.99F}}) {
    EXPECT_THAT(generate(logits, 30, settings, biases), Each(testing::AnyOf(0, 1, 2)));
  }
}

TEST_P(Sampler, ScoresOutOfRangeStillGiveAToken) {
  const SamplerSettings settings{.temperature = 1, .top_p = 0.9F, .repetition_penalty = 1e-30F};
  EXPECT_THAT(generate({1, 1e20F, 3}, 3, settings, {}, {1}), Each(1));
  EXPECT_THAT(generate({1, 1e20F, 3}, 3, {.temperature = 1, .repetition_penalty = 1e-30F}, {}, {1}),
              Each(1));
  EXPECT_THAT(generate({1, 2}, 3, settings, {{0, -kInfinity}, {1, -kInfinity}}),
              Each(testing::AnyOf(0, 1)));
}

TEST_P(Sampler, OpenForgetsTheSlotsLastSequence) {
  Driver driver = load(model_with_logits(std::vector<float>{4, 3, 2.5F, 0}));
  const SamplerSettings settings{.repetition_penalty = 2, .frequency_penalty = 5};
  driver.open(0, settings, {{3, 9}}, {1});
  EXPECT_THAT(tokens_of(draw(driver, 1, 3)), ElementsAre(3, 0, 2));
  driver.open(0, settings, {{2, -0.25F}});
  EXPECT_THAT(tokens_of(draw(driver, 1, 4)), ElementsAre(0, 1, 2, 3));
  driver.open(0);
  EXPECT_THAT(tokens_of(draw(driver, 1, 2)), Each(0));
}

TEST_P(Sampler, TargetsLeaveTheSlotsStateAlone) {
  Driver driver = load(model_with_logits(std::vector<float>{0, 1, 2}));
  driver.open(0, {.presence_penalty = 5});
  EXPECT_THAT(tokens_of(driver.step({{0, RowKind::kPrompt, {0, 0}, Ask::kDrawLogits}})),
              ElementsAre(2, 2));
}

// Logits are FP32 in every precision. The CPU's sampler is one piece of code, so one will do there.
std::vector<Target> sampler_targets() {
  std::vector<Target> some = targets();
  std::erase_if(some, [](const Target& target) {
    return target.device == "cpu" && target.dtype != DType::kF32;
  });
  return some;
}

INSTANTIATE_TEST_SUITE_P(, Sampler, testing::ValuesIn(sampler_targets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfuse::test
