// Recurrent states and their snapshots behind the public Engine. The fake device checks each step.
#include <gmock/gmock.h>

#include "fake_device.h"
#include "prefix_hits.h"

namespace warpfuse {
namespace {

constexpr int kStatePages = 5;

std::vector<int> hits_of(std::vector<Stream> streams) {
  std::vector<int> hits;
  for (Stream& stream : streams) hits.push_back(stream.completion().cached_tokens);
  return hits;
}

TEST(NextTurn, ReusesAllButTheLastPageThatItKeeps) {
  for (const int state_pages : {0, kStatePages}) {
    for (const int size : {1024, 1025, 1027, 1040, 1100}) {
      for (const int rewritten : {0, 4, 16}) {
        SCOPED_TRACE(testing::Message() << state_pages << ", " << size << ", " << rewritten);
        FakeModel model{.windows = {0, state_pages > 0 ? 0 : 200}, .state_pages = state_pages};
        Engine engine = model.engine({.kv_cache_tokens = 1280});
        engine.complete(some_tokens(size), {.max_tokens = 150});
        const int kept = size - rewritten;
        EXPECT_GE(cached_tokens(engine, joined(some_tokens(kept), some_tokens(99, 1))),
                  (kept - 1) / kPageTokens * kPageTokens);
      }
    }
  }
}

TEST(NextTurn, OfManyConversationsAtOnceIsAHit) {
  FakeModel model{.state_pages = kStatePages};
  Engine engine = model.engine();
  for (int turn = 1; turn <= 4; ++turn) {
    std::vector<Prompt> prompts;
    for (int seed = 0; seed < 20; ++seed)
      prompts.emplace_back(some_tokens(turn * 128 + 50, seed * 7919));
    EXPECT_THAT(
        hits_of(engine.stream_all(prompts, std::vector<SamplingParams>{{.max_tokens = 40}})),
        testing::Each((turn - 1) * 128));
  }
}

TEST(Snapshots, ServeIdenticalPromptsThatArriveTogetherButOnlyUnderOneSalt) {
  FakeModel model{.device_name = "cuda:0", .state_pages = kStatePages};
  Engine engine = model.engine();
  const std::vector<Prompt> prompts{some_tokens(300)};
  EXPECT_THAT(
      hits_of(engine.stream_all(prompts, std::vector<SamplingParams>{{.max_tokens = 3, .n = 3}})),
      testing::ElementsAre(0, 256, 256));
  EXPECT_EQ(model.snapshots, 1);
  EXPECT_EQ(cached_tokens(engine, some_tokens(300), "salt"), 0);
}

// The second has three snapshots, which is more than a segment may write.
TEST(Snapshots, AreTakenWherePromptsPart) {
  FakeModel model{.device_name = "cuda:0", .state_pages = kStatePages};
  Engine engine = model.engine();
  std::vector<Prompt> prompts;
  for (int seed = 1; seed <= 4; ++seed)
    prompts.emplace_back(joined(some_tokens(400), some_tokens(245, seed)));
  EXPECT_THAT(hits_of(engine.stream_all(prompts, std::vector<SamplingParams>{{.max_tokens = 3}})),
              testing::ElementsAre(0, 0, 384, 384));
  EXPECT_EQ(cached_tokens(engine, std::get<TokenIds>(prompts[1])), 640);
}

TEST(Snapshots, KeepThePoolOfASmallWorkloadSmall) {
  FakeModel model{.state_pages = 50};
  Engine engine = model.engine({.max_context = 256});
  for (int seed = 0; seed < 60; ++seed) cached_tokens(engine, some_tokens(200, seed * 7919));
  const int64_t pages =
      engine.stats().kv_cache_tokens_allocated * (256 * 52 + 150) / engine.info().kv_cache_tokens;
  EXPECT_LT(pages, 11 * 50 + 60);
  EXPECT_EQ(cached_tokens(engine, some_tokens(200, 52 * 7919)), 128);
  EXPECT_EQ(cached_tokens(engine, some_tokens(200, 0)), 0);
}

TEST(Snapshots, GiveWayToRequests) {
  FakeModel model{.state_pages = kStatePages};
  Engine engine = model.engine({.kv_cache_tokens = 8 * kPageTokens});
  std::vector<Prompt> prompts;
  for (int seed = 1; seed <= 4; ++seed) prompts.emplace_back(some_tokens(150, seed));
  hits_of(engine.stream_all(prompts, std::vector<SamplingParams>{{.max_tokens = 30}}));
  EXPECT_EQ(engine.stats().preemptions, 0);
  engine.close();
  EXPECT_EQ(model.most_segments, 4) << "their states and pages fill the pool";
  EXPECT_EQ(model.snapshots, 0);
}

TEST(Snapshots, BecomeTheStateWhereThereIsNoRoomForACopy) {
  FakeModel model{.state_pages = kStatePages, .most_pages = 2 + 2 * kStatePages};
  Engine engine = model.engine();
  cached_tokens(engine, some_tokens(150));
  EXPECT_EQ(cached_tokens(engine, some_tokens(380)), 128);
}

TEST(RecurrentState, ARequestThatFillsThePoolRunsAloneInShorterSteps) {
  FakeModel model{.device_name = "cuda:0",
                  .free_bytes = FakeModel::kWeightBytes + 30 * FakeModel::kPageBytes,
                  .windows = {0, 128},
                  .state_pages = kStatePages};
  Engine engine = model.engine({.warn = [](const std::string&) {}});
  const int context = engine.info().max_context;
  EXPECT_EQ(context, (25 - kStatePages - 3) * kPageTokens);
  for (const int prompt : {200, context - 100, context - 100}) {
    EXPECT_EQ(engine.complete(some_tokens(prompt), {.max_tokens = 100}).token_ids,
              FakeModel::continuation(some_tokens(prompt), 100));
  }
  EXPECT_EQ(engine.stats().preemptions, 0);
}

TEST(RecurrentState, DraftsKeepToTheMostGuesses) {
  FakeModel model{.next_token = [](auto sequence) { return sequence[sequence.size() - 100]; },
                  .state_pages = kStatePages};
  EXPECT_EQ(
      model.engine({.speculate = 31}).complete(some_tokens(100), {.max_tokens = 100}).token_ids,
      some_tokens(100));
  EXPECT_EQ(std::ranges::max(model.step_rows, {}, &FakeModel::StepRows::generated).generated,
            1 + kMaxGuesses);
}

TEST(RecurrentState, ScoresAndMasksCutAPromptOnlyAtChunks) {
  FakeModel plain, model{.state_pages = kStatePages};
  Engine reference = plain.engine(), engine = model.engine();
  for (const EvaluateOptions& options :
       {EvaluateOptions{}, {.decode_path = true}, {.start = 300}, {.start = 300}}) {
    EXPECT_EQ(engine.score(some_tokens(333), options), reference.score(some_tokens(333), options));
  }
  const SamplingParams params{.max_tokens = 3, .mask = [](auto, auto allowed) { allowed[0] = 6; }};
  EXPECT_EQ(engine.complete(some_tokens(99), params).token_ids,
            reference.complete(some_tokens(99), params).token_ids);
}

}  // namespace
}  // namespace warpfuse
