// Running short of pages behind the public Engine, on a fake asynchronous device.
#include <gmock/gmock.h>

#include <atomic>
#include <random>
#include <thread>

#include "expectations.h"
#include "fake_device.h"
#include "prefix_hits.h"
#include "soak.h"

namespace warpfuse {
namespace {

using namespace std::chrono_literals;

template <class Condition>
void wait_until(Condition holds) {
  while (!holds()) std::this_thread::sleep_for(1ms);
}

TEST(Preemption, LeavesCachedTokensAsTheyWereAndDeliversEachTokenOnce) {
  FakeModel model;
  Engine engine = model.engine({.kv_cache_tokens = 7 * kPageTokens});
  const std::vector<Prompt> prompts = {some_tokens(200, 1), some_tokens(200, 2)};
  std::vector<Stream> streams =
      engine.stream_all(prompts, std::vector<SamplingParams>{{.max_tokens = 300}});
  TokenIds streamed;
  while (const auto event = streams[1].next()) streamed.push_back(event->token_ids.at(0));
  EXPECT_EQ(streamed, FakeModel::continuation(some_tokens(200, 2), 300));
  EXPECT_EQ(streams[1].completion().cached_tokens, 0);
  EXPECT_EQ(engine.stats().preemptions, 1);
  engine.close();
  EXPECT_EQ(prompt_rows(model), 3 * 200 - kPageTokens) << "the replay reuses its own page";
}

TEST(Growth, ThatIsRefusedMakesRequestsWaitAndNoneFails) {
  FakeModel model{.most_pages = 2};
  Engine engine = model.engine();
  Stream large = engine.stream(kPrompt, {.max_tokens = 600});
  wait_until([&] { return engine.stats().preemptions > 0; });
  EXPECT_EQ(engine.complete(kPrompt, {.max_tokens = 9}).token_ids,
            FakeModel::continuation(kPrompt, 9));

  const auto start = std::chrono::steady_clock::now();
  const int refusals = model.refusals;
  EXPECT_FALSE(large.wait_for_end(50ms));
  const int retries = model.refusals - refusals;
  EXPECT_LE(retries, 2 + (std::chrono::steady_clock::now() - start) / 10ms);

  model.most_pages = FakeModel::kUnlimited;
  EXPECT_EQ(large.completion().token_ids, FakeModel::continuation(kPrompt, 600));
  EXPECT_EQ(engine.stats().kv_cache_tokens_allocated, 5 * kPageTokens);
}

TEST(Growth, ARequestThatWaitsForItCanBeCancelledOrClosed) {
  FakeModel model{.most_pages = 0};
  Engine engine = model.engine();
  Stream cancelled = engine.stream(kPrompt);
  Stream closed = engine.stream(kPrompt);
  wait_until([&] { return model.refusals > 1; });
  cancelled.cancel();
  wait_until([&] { return engine.stats().waiting == 1; });
  engine.close();
  expect_error<Error>([&] { closed.completion(); }, {"closed"});
}

TEST(Growth, AWindowKeepsALongReplyToAFewPages) {
  FakeModel model{.windows = {100}};
  Engine engine = model.engine();
  EXPECT_EQ(engine.complete(kPrompt, {.max_tokens = 3000}).token_ids.size(), 3000);
  EXPECT_EQ(engine.stats().kv_cache_tokens_allocated, 2 * kPageTokens);
}

struct SoakJob {
  TokenIds prompt;
  SamplingParams params;
  Completion alone;
  std::vector<float> logits;  // if set, the job asks for these too
};

// Prompts end just short of a page's edge, so that their replies need another page.
std::vector<SoakJob> soak_jobs(Engine&& solo) {
  const TokenMask odd_then_even = [](auto output, auto allowed) {
    std::ranges::fill(allowed, output.size() % 2 == 0 ? 0xaaaaaaaa : 0x55555555);
  };
  std::mt19937 random(1);
  std::vector<SoakJob> jobs;
  for (int index = 0; index < 60; ++index) {
    SoakJob job{some_tokens(static_cast<int>(1 + index % 3) * kPageTokens - 66, index % 4)};
    for (auto own = random() % 3; own > 0; --own) job.prompt.push_back(index);
    job.params = {.max_tokens = index % 2 == 0 ? 80 : 1 + static_cast<int>(random() % 9),
                  .presence_penalty = index % 7 == 0 ? 1.F : 0.F,
                  .logprobs = 0,
                  .prompt_logprobs = index % 29 == 1,
                  .mask = index % 22 == 2 ? odd_then_even : nullptr,
                  .cache_salt = index % 5 == 0 ? "salt" : ""};
    if (index % 6 == 4) job.params.min_tokens = index, job.params.stop_token_ids = {2};
    job.alone = solo.complete(job.prompt, job.params);
    if (index == 5) job.logits = solo.logits(job.prompt);
    jobs.push_back(std::move(job));
  }
  return jobs;
}

void expect_solo_result(const SoakJob& job, const Completion& actual) {
  Completion expected = job.alone;
  if (actual.finish_reason == FinishReason::kCancelled) {
    expected.token_ids.resize(actual.token_ids.size());
    expected.logprobs.resize(actual.token_ids.size());
  }
  EXPECT_EQ(actual.token_ids, expected.token_ids);
  EXPECT_EQ(actual.logprobs, expected.logprobs);
  EXPECT_EQ(actual.prompt_logprobs, expected.prompt_logprobs);
}

// Enough requests to crowd the pool, even while no other client gets a turn.
constexpr int kListSize = 8;

void run_list(Engine& engine, const std::vector<SoakJob>& jobs, std::mt19937& random) {
  std::vector<const SoakJob*> chosen;
  std::vector<Prompt> prompts;
  std::vector<SamplingParams> params;
  for (int index = 0; index < kListSize; ++index) {
    const SoakJob* job = chosen.emplace_back(&jobs[random() % jobs.size()]);
    prompts.emplace_back(job->prompt), params.push_back(job->params);
  }
  std::vector<Stream> streams = engine.stream_all(prompts, params);
  for (Stream& stream : streams) {
    if (random() % 9 == 0) stream.next(), stream.cancel();
  }
  for (size_t index = 0; const SoakJob* job : chosen) {
    if (!job->logits.empty()) {
      EXPECT_EQ(engine.logits(job->prompt), job->logits);
    }
    expect_solo_result(*job, streams[index++].completion());
  }
}

// Depends on every token in sight, and with so few tokens drafts both hit and miss.
int32_t one_of_three(std::span<const int32_t> sequence) {
  uint32_t hash = 0;
  for (const int32_t token : sequence) hash = hash * 31 + token;
  return static_cast<int32_t>(mix_bits(hash) % 3);
}

void soak(const std::vector<int>& windows, int requests, bool refuses, int state_pages = 0) {
  FakeModel roomy{.next_token = one_of_three, .windows = windows};
  const std::vector<SoakJob> jobs = soak_jobs(roomy.engine({.prefix_cache = false}));
  FakeModel model{.next_token = one_of_three, .windows = windows, .state_pages = state_pages};
  EngineOptions options{.max_batch = 6, .speculate = 3};
  if (refuses) model.most_pages = 5 * static_cast<int>(windows.size()) + 2 * state_pages;
  if (!refuses) options.kv_cache_tokens = 5 * kPageTokens;
  Engine engine = model.engine(options);
  // A crowded pool may never have room for a snapshot, so a long prompt first runs alone.
  expect_solo_result(jobs[8], engine.complete(jobs[8].prompt, jobs[8].params));

  std::atomic<int> started = 0;
  std::vector<std::jthread> clients;
  for (int seed = 0; seed < 3; ++seed) {
    clients.emplace_back([&, seed] {
      std::mt19937 random(seed);
      while (started.fetch_add(kListSize) < requests) run_list(engine, jobs, random);
    });
  }
  clients.clear();
  wait_until([&] {
    const EngineStats stats = engine.stats();
    return stats.running + stats.waiting == 0;
  });
  EXPECT_EQ(engine.stats().kv_cache_tokens_used, 0);
  EXPECT_GT(engine.stats().preemptions, requests / 100);
  engine.close();
  EXPECT_EQ(model.snapshots > 0 && model.replayed_guesses > 0, state_pages > 0);
}

TEST(Preemption, ThousandsOfRequestsEqualTheirSoloRunsAndEveryPageComesBack) {
  soak({0}, kSoakRequests, /*refuses=*/false);
}

TEST(Preemption, WindowsAndADeviceWithoutMemoryChangeNothing) {
  soak({0, 30, 150}, 1000, /*refuses=*/false);
  soak({0, 30}, 1000, /*refuses=*/true);
  soak({150}, 1000, /*refuses=*/false);
}

TEST(Preemption, RecurrentStatesChangeNothing) {
  soak({0}, 1000, /*refuses=*/false, /*state_pages=*/2);
  soak({0, 30}, 500, /*refuses=*/true, /*state_pages=*/3);
}

}  // namespace
}  // namespace warpfuse
