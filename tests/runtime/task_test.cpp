// What sampling options and prompts resolve to, and which are refused.
#include "runtime/task.h"

#include <gmock/gmock.h>

#include <cmath>

#include "core/error.h"
#include "expectations.h"
#include "fake_device.h"

namespace warpfuse {
namespace {

using testing::ElementsAre;

// The settings that reach the back end.
SamplerSettings resolve(const GenerationDefaults& defaults, SamplingParams params = {}) {
  FakeModel model{.generation = defaults};
  params.max_tokens = 1;
  model.engine().complete(kPrompt, params);
  return model.last_sampler;
}

TEST(Sampling, WithoutDoSampleItIsGreedyUnlessATemperatureIsGiven) {
  const GenerationDefaults defaults{.temperature = 0.6F, .top_p = 0.9F};
  EXPECT_EQ(resolve(defaults).temperature, 0);
  const SamplerSettings sampled = resolve(defaults, {.temperature = 0.8F});
  EXPECT_EQ(sampled.temperature, 0.8F);
  EXPECT_EQ(sampled.top_p, 0.9F);
  EXPECT_EQ(sampled.top_k, 0);
}

TEST(Sampling, AFilterTurnsSamplingOnAtTheModelsTemperatureOrElseOne) {
  for (SamplingParams params : {SamplingParams{.top_k = 5}, {.top_p = 0.9F}, {.min_p = 0.1F}}) {
    EXPECT_EQ(resolve({}, params).temperature, 1);
    EXPECT_EQ(resolve({.temperature = 0.F}, params).temperature, 1);
    EXPECT_EQ(resolve({.temperature = 0.6F}, params).temperature, 0.6F);
    params.temperature = 0;
    EXPECT_EQ(resolve({.do_sample = true}, params).temperature, 0);
  }
}

TEST(Sampling, SeveralResultsOfAPromptSampleWithSuccessiveSeeds) {
  const TaskFactory factory{.vocab_size = 300, .max_context = 512, .kv_cache_tokens = 512};
  std::vector<uint64_t> seeds;
  for (const Task& task : factory.generations(kPrompt, {.seed = ~uint64_t{0}, .n = 3})) {
    EXPECT_EQ(task.sampler.temperature, 1);
    seeds.push_back(task.sampler.seed);
  }
  EXPECT_THAT(seeds, ElementsAre(~uint64_t{0}, 0, 1));
}

TEST(Sampling, InfoHasTheTemperatureOfARequestWithoutOptions) {
  for (const bool do_sample : {false, true}) {
    FakeModel model{.generation = {.do_sample = do_sample, .temperature = 0.6F}};
    EXPECT_EQ(model.engine().info().default_temperature, do_sample ? 0.6F : 0);
  }
}

TEST(Sampling, UnsetValuesComeFromTheModelAndGivenOnesWin) {
  const GenerationDefaults defaults{
      .do_sample = true, .min_p = 0.1F, .repetition_penalty = 1.1F, .top_k = 20};
  const SamplerSettings stored = resolve(defaults);
  EXPECT_EQ(stored.temperature, 1);
  EXPECT_EQ(stored.top_k, 20);
  EXPECT_EQ(stored.top_p, 1);
  EXPECT_EQ(stored.min_p, 0.1F);
  EXPECT_EQ(stored.repetition_penalty, 1.1F);
  const SamplerSettings given =
      resolve(defaults, {.temperature = 0, .top_k = 0, .min_p = 0, .repetition_penalty = 1});
  EXPECT_EQ(given.temperature, 0);
  EXPECT_EQ(given.top_k, 0);
  EXPECT_EQ(given.min_p, 0);
  EXPECT_FALSE(given.penalises());
}

TEST(Sampling, ExtremesAreNormalisedForTheBackEnd) {
  EXPECT_EQ(resolve({}, {.temperature = 1e-42F}).temperature, 0);
  EXPECT_EQ(resolve({}, {.top_k = 1'000'000}).top_k, 0);
  FakeModel model;
  model.engine().complete(kPrompt, {.max_tokens = 1, .logit_bias = {{1, -3e38F}, {2, 5}}});
  ASSERT_EQ(model.last_biases.size(), 2);
  EXPECT_EQ(model.last_biases[0].bias, -INFINITY);
  EXPECT_EQ(model.last_biases[1].bias, 5);
}

TEST(Sampling, ASeedIsKeptAndNoSeedIsFresh) {
  EXPECT_EQ(resolve({}, {.temperature = 1, .seed = 7}).seed, 7);
  EXPECT_NE(resolve({}, {.temperature = 1}).seed, resolve({}, {.temperature = 1}).seed);
}

TEST(Sampling, BadValuesAreRefusedByNameAndTheEngineCarriesOn) {
  FakeModel model{.generation = {.top_p = 7.F}};
  Engine engine = model.engine();
  expect_error<ModelError>([&] { engine.stream(kPrompt); }, {"top_p", "generation_config.json"});
  const auto refused = [&](SamplingParams params, std::initializer_list<const char*> words) {
    params.top_p = params.top_p.value_or(1);
    expect_error([&] { engine.stream(kPrompt, params); }, words);
  };
  refused({.max_tokens = -1}, {"max_tokens", "-1"});
  for (const float temperature : {-1.F, NAN, INFINITY}) {
    refused({.temperature = temperature}, {"temperature"});
  }
  refused({.top_k = -2}, {"top_k"});
  refused({.top_p = 1.5F}, {"top_p", "from 0 to 1", "1.5"});
  refused({.min_p = -0.1F}, {"min_p"});
  refused({.repetition_penalty = 0}, {"repetition_penalty"});
  refused({.presence_penalty = NAN}, {"presence_penalty"});
  refused({.frequency_penalty = INFINITY}, {"frequency_penalty"});
  refused({.logit_bias = {{300, 1}}}, {"logit_bias", "300"});
  refused({.logit_bias = {{1, INFINITY}}}, {"logit_bias"});
  refused({.logprobs = 21}, {"logprobs", "20"});
  refused({.n = 0}, {"n must be from 1"});
  refused({.n = 2}, {"n is 2", "stream_all"});
  SamplingParams bans;
  for (int token = 0; token < FakeModel::kVocabSize; ++token) bans.logit_bias[token] = -INFINITY;
  refused(bans, {"bans every token"});
  EXPECT_EQ(engine.complete(kPrompt, {.top_p = 1}).token_ids.size(), 256);
}

TEST(Context, APromptUnderAtAndOverTheLimit) {
  FakeModel model;
  Engine engine = model.engine({.max_context = 128});
  for (const auto max_tokens : {std::optional<int>(), std::optional(2'000'000'000)}) {
    const Completion last = engine.complete(some_tokens(127), {.max_tokens = max_tokens});
    EXPECT_EQ(last.token_ids, FakeModel::continuation(some_tokens(127), 1));
    EXPECT_EQ(last.finish_reason, FinishReason::kLength);
  }
  expect_error([&] { engine.stream(some_tokens(128)); }, {"128 tokens", "max_context"});
  expect_error([&] { engine.stream(some_tokens(129)); }, {"129 tokens", "max_context is 128"});
  EXPECT_EQ(engine.score(some_tokens(128)).size(), 127);
  EXPECT_EQ(engine.logits(some_tokens(128)).size(), 128 * FakeModel::kVocabSize);
  expect_error([&] { engine.score(some_tokens(129)); }, {"max_context"});
}

TEST(Context, NoTokensMayBeAskedFor) {
  FakeModel model;
  const Completion completion = model.engine().complete(kPrompt, {.max_tokens = 0});
  EXPECT_TRUE(completion.token_ids.empty());
  EXPECT_EQ(completion.finish_reason, FinishReason::kLength);
  EXPECT_EQ(model.submitted_steps, 0);
}

TEST(Context, ARequestLargerThanThePoolIsRefusedAtOnce) {
  FakeModel model;
  Engine engine = model.engine({.kv_cache_tokens = 256});
  expect_error([&] { engine.stream(kPrompt, {.max_tokens = 254}); }, {"never fit", "256"});
  expect_error([&] { engine.stream(some_tokens(256)); }, {"kv_cache_tokens"});
  expect_error([&] { engine.score(some_tokens(257)); }, {"kv_cache_tokens"});
  EXPECT_EQ(engine.complete(kPrompt).token_ids.size(), 253);
}

TEST(Logits, MoreThanTheHostCanHoldAreRefusedWithTheBytes) {
  const TaskFactory tasks{.vocab_size = 1 << 30, .max_context = 65536, .kv_cache_tokens = 65536};
  const TokenIds prompt(65536);
  expect_error<DeviceError>([&] { tasks.evaluation(prompt, Goal::kLogits, {}); },
                            {"281474976710656 bytes", "use score"});
  EXPECT_EQ(tasks.evaluation(prompt, Goal::kScore, {}).results, 65535);
}

TEST(Context, AnEmptyPromptStartsFromBosOrIsRefused) {
  FakeModel with_bos{.generation = {.bos_token = 4}};
  EXPECT_EQ(with_bos.engine().complete(TokenIds{}, {.max_tokens = 3}).token_ids,
            FakeModel::continuation({4}, 3));
  FakeModel without;
  Engine engine = without.engine();
  expect_error([&] { engine.stream(TokenIds{}); }, {"empty", "bos_token_id"});
  expect_error([&] { engine.logits(TokenIds{}); }, {"empty"});
}

TEST(Context, IdsOutOfRangeAreRefusedAndOthersCarryOn) {
  FakeModel model;
  Engine engine = model.engine();
  Stream other = engine.stream(kPrompt);
  expect_error([&] { engine.stream(TokenIds{1, -1}); }, {"-1", "0 to 299"});
  expect_error([&] { engine.score(TokenIds{1, 300}); }, {"300", "0 to 299"});
  EXPECT_EQ(other.completion().token_ids, FakeModel::continuation(kPrompt, 256));
}

}  // namespace
}  // namespace warpfuse
