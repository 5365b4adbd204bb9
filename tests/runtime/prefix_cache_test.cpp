// The prefix cache behind the public Engine, on a fake asynchronous device.
#include <gmock/gmock.h>

#include "expectations.h"
#include "fake_device.h"
#include "prefix_hits.h"

namespace warpfuse {
namespace {

TEST(PrefixCache, ReusesWholePagesButNeverTheLastToken) {
  for (const auto& [common, cached] : {std::pair{127, 0}, {128, 128}, {129, 128}, {256, 256}}) {
    FakeModel model;
    Engine engine = model.engine();
    EXPECT_EQ(cached_tokens(engine, some_tokens(300)), 0);
    EXPECT_EQ(cached_tokens(engine, joined(some_tokens(common), some_tokens(40, 1))), cached);
    EXPECT_EQ(cached_tokens(engine, some_tokens(common)), (common - 1) / 128 * 128);
  }
}

TEST(PrefixCache, IsSeparateForEachSalt) {
  FakeModel model;
  Engine engine = model.engine();
  for (const int cached : {0, 256}) {
    for (const std::string& salt : {std::string("a"), {"ab"}, {""}, {"a\0", 2}}) {
      EXPECT_EQ(cached_tokens(engine, some_tokens(300), salt), cached);
    }
  }
}

TEST(PrefixCache, PromptsThatArriveTogetherShareOnlyUnderEqualSalts) {
  FakeModel model;
  Engine engine = model.engine();
  const std::vector<Prompt> prompts(3, some_tokens(300));
  const std::vector<SamplingParams> params{
      {.cache_salt = "a"}, {.cache_salt = "b"}, {.cache_salt = "a"}};
  std::vector<int> cached;
  for (Stream& stream : engine.stream_all(prompts, params)) {
    cached.push_back(stream.completion().cached_tokens);
  }
  EXPECT_THAT(cached, testing::ElementsAre(0, 0, 256));
}

TEST(PrefixCache, CanBeSwitchedOff) {
  FakeModel model;
  Engine engine = model.engine({.prefix_cache = false});
  for (int run = 0; run < 2; ++run) EXPECT_EQ(cached_tokens(engine, some_tokens(300)), 0);
}

TEST(PrefixCache, PromptsThatArriveTogetherComputeTheirPrefixOnce) {
  FakeModel model;
  Engine engine = model.engine();
  std::vector<Prompt> prompts;
  for (int seed = 1; seed <= 8; ++seed)
    prompts.emplace_back(joined(some_tokens(384), some_tokens(5, seed)));
  std::vector<Stream> streams =
      engine.stream_all(prompts, std::vector<SamplingParams>{{.max_tokens = 3}});
  for (size_t index = 0; index < streams.size(); ++index) {
    EXPECT_EQ(streams[index].completion().token_ids,
              FakeModel::continuation(std::get<TokenIds>(prompts[index]), 3));
  }
  engine.close();
  EXPECT_EQ(prompt_rows(model), 384 + 8 * 5);
}

TEST(PrefixCache, NeverOffersWhatDecodeWrote) {
  FakeModel model;
  Engine engine = model.engine();
  const TokenIds prompt = some_tokens(200);
  const TokenIds output = engine.complete(prompt, {.max_tokens = 200}).token_ids;
  EXPECT_EQ(cached_tokens(engine, joined(prompt, output)), 128);

  engine.score(some_tokens(300, 1), {.decode_path = true});
  EXPECT_EQ(cached_tokens(engine, some_tokens(300, 1)), 0);
}

TEST(PrefixCache, ScoringWithoutAStartNeitherFillsNorReadsIt) {
  FakeModel model;
  Engine engine = model.engine();
  const std::vector<float> scores = engine.score(some_tokens(256));
  EXPECT_EQ(cached_tokens(engine, some_tokens(300)), 0);
  EXPECT_EQ(engine.score(some_tokens(256)), scores);
}

TEST(PrefixCache, ScoresFromAStartReuseThePagesBeforeIt) {
  FakeModel model;
  Engine engine = model.engine();
  const auto rows_to_score = [&](int ending, const EvaluateOptions& options) {
    const TokenIds prompt = joined(some_tokens(300), some_tokens(9, ending));
    const std::vector<float> all = engine.score(prompt);
    const int before = prompt_rows(model);
    EXPECT_EQ(engine.score(prompt, options),
              std::vector(all.begin() + *options.start - 1, all.end()));
    return prompt_rows(model) - before;
  };
  EXPECT_EQ(rows_to_score(1, {.start = 300}), 308);
  EXPECT_EQ(rows_to_score(2, {.start = 300}), 308 - 256);
  EXPECT_EQ(rows_to_score(3, {.start = 257}), 308 - 256);
  EXPECT_EQ(rows_to_score(4, {.start = 256}), 308 - 128);
  EXPECT_EQ(rows_to_score(5, {.start = 1}), 308);
  EXPECT_EQ(rows_to_score(6, {.start = 309}), 0);
  EXPECT_EQ(rows_to_score(7, {.start = 300, .cache_salt = "a"}), 308);
  for (const int start : {-1, 0, 4}) {
    expect_error([&] { engine.score(kPrompt, {.start = start}); }, {"start must be from 1 to 3"});
  }
  expect_error([&] { engine.logits(kPrompt, {.start = 1}); }, {"start is for score"});
}

TEST(PrefixCache, ACancelledPromptOffersOnlyWhatWasWritten) {
  FakeModel model{.allowed_steps = 0};
  Engine engine = model.engine();
  Stream stream = engine.stream(some_tokens(3000));
  model.wait_until_held();
  stream.cancel();
  const int written = prompt_rows(model);
  ASSERT_LT(written, 2000);
  model.allow_steps(FakeModel::kUnlimited);
  EXPECT_EQ(cached_tokens(engine, some_tokens(3000)), written / 128 * 128);
}

TEST(PrefixCache, GivesWayToARequestThatNeedsTheWholePool) {
  FakeModel model;
  Engine engine = model.engine({.kv_cache_tokens = 4 * kPageTokens});
  cached_tokens(engine, some_tokens(500));
  EXPECT_EQ(cached_tokens(engine, some_tokens(500)), 384);
  EXPECT_EQ(cached_tokens(engine, some_tokens(500, 1)), 0);
  EXPECT_EQ(cached_tokens(engine, some_tokens(500)), 0);
}

}  // namespace
}  // namespace warpfuse
