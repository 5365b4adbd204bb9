// The promise that nothing around a request changes its tokens or log-probabilities.
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <thread>

#include "mixed_jobs.h"
#include "soak.h"

namespace warpfuse {
namespace {

// Has `clients` threads call `run(index, random)` for each index below `count`.
template <class Run>
void from_threads(int clients, int count, Run run) {
  std::atomic<int> next = 0;
  std::vector<std::jthread> threads;
  for (int seed = 0; seed < clients; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      for (int index; (index = next++) < count;) run(index, random);
    });
  }
}

std::vector<Completion> at_random_times(Engine& engine, const std::vector<Job>& jobs) {
  std::vector<Completion> all(jobs.size());
  from_threads(12, jobs.size(), [&](int index, std::mt19937& random) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 3000));
    all[index] = engine.complete(jobs[index].prompt, jobs[index].params);
  });
  return all;
}

class Invariance : public OnDevice {
 protected:
  static void expect_same_bits_however_requests_run(const std::string& cache,
                                                    const ModelSpec& spec = small_model(),
                                                    int requests = 50);
};

void Invariance::expect_same_bits_however_requests_run(const std::string& cache,
                                                       const ModelSpec& spec, int requests) {
  std::vector<Job> jobs = mixed_jobs(requests, 40);
  // Twins that come first and have no mask share a page in any pool, however late other masks are.
  jobs[0] = jobs[1] = jobs[4];
  const std::vector<Completion> expected =
      alone(load({.kv_cache_dtype = cache, .prefix_cache = false, .speculate = 0}, spec), jobs);
  for (const int speculate : {0, 6}) {
    SCOPED_TRACE(speculate);
    const auto expect_same = [&](const char* how, const std::vector<Completion>& all) {
      for (size_t index = 0; index < all.size(); ++index)
        EXPECT_TRUE(same(all[index], expected[index])) << how << ", request " << index;
    };
    const auto check = [&](const char* how, const std::vector<Completion>& all) {
      expect_same(how, all);
      EXPECT_TRUE(std::ranges::any_of(all, &Completion::cached_tokens)) << how;
      EXPECT_EQ(std::ranges::any_of(all, &Completion::speculated_tokens), speculate > 0) << how;
    };
    Engine engine = load({.kv_cache_dtype = cache, .speculate = speculate}, spec);
    check("batched, cold", batched(engine, jobs));
    check("batched, warm", batched(engine, jobs));
    check("at random times", at_random_times(engine, jobs));
    check("alone", alone(std::move(engine), jobs));
    Engine cramped = load({.kv_cache_dtype = cache,
                           .max_batch = 5,
                           .kv_cache_tokens = 5 * kPageTokens,
                           .speculate = speculate},
                          spec);
    const std::vector<Completion> crowded = batched(cramped, jobs);
    // States leave no room for snapshots there.
    spec.layers.front().linear_attention ? expect_same("batched in a small pool", crowded)
                                         : check("batched in a small pool", crowded);
    // In some orders of arrival, this pool evicts each prefix before its next use.
    expect_same("at random times in a small pool", at_random_times(cramped, jobs));
  }
}

TEST_P(Invariance, FiftyMixedRequestsGiveTheSameBitsHoweverTheyRun) {
  expect_same_bits_however_requests_run("auto");
}

TEST_P(Invariance, AnFp8CacheGivesTheSameBitsHoweverRequestsRun) {
  expect_same_bits_however_requests_run("fp8");
}

TEST_P(Invariance, ARecurrentModelGivesTheSameBitsHoweverRequestsRun) {
  expect_same_bits_however_requests_run("auto", recurrent_model(), /*requests=*/28);
}

TEST_P(Invariance, GemmaGivesTheSameBitsHoweverRequestsRun) {
  expect_same_bits_however_requests_run("auto", gemma_model(), /*requests=*/28);
}

// A prompt is cut where the ones before it leave off, and the next turn starts from its pages.
TEST_P(Invariance, ALongPromptGivesTheSameBitsCutAnywhereAndInTheNextTurn) {
  const SamplingParams params{.max_tokens = 4, .logprobs = 2};
  TokenIds next_turn = tokens(894, 1);
  next_turn.insert(next_turn.end(), 60, 7);
  for (const ModelSpec& spec : {recurrent_model(), gemma_model()}) {
    Engine cold = load({.prefix_cache = false}, spec);
    const Completion expected = cold.complete(tokens(898, 1), params);
    for (const int before : {1, 70, 190, 255}) {
      const std::vector<Job> jobs{{tokens(before, 2), params},
                                  {tokens(900, 3), params},
                                  {tokens(900, 4), params},
                                  {tokens(898, 1), params}};
      EXPECT_TRUE(same(batched(cold, jobs).back(), expected)) << before;
    }
    Engine warm = load({}, spec);
    warm.complete(tokens(898, 1), params);
    const Completion second = warm.complete(next_turn, params);
    EXPECT_EQ(second.cached_tokens, 768);
    EXPECT_TRUE(same(second, cold.complete(next_turn, params)));
  }
}

// Every request outgrows its first page, and most outgrow the windows.
TEST_P(Invariance, PreemptedRequestsResumeWithTheSameBits) {
  std::vector<Job> jobs = mixed_jobs(14, 1);
  for (Job& job : jobs) job.params.max_tokens = 200;
  const auto llama = [](const std::vector<int>& windows) {
    return test::random_model(
        {.sizes = {kVocabSize, 32, 32, 1, 1, 32, 2, 1024}, .windows = windows});
  };
  for (const ModelSpec& spec : {llama({0}), llama({0, 40}), recurrent_model(), gemma_model()}) {
    const std::vector<Completion> expected = alone(load({.prefix_cache = false}, spec), jobs);
    Engine cramped = load({.kv_cache_tokens = 6 * kPageTokens, .speculate = 3}, spec);
    const std::vector<Completion> actual = batched(cramped, jobs);
    for (size_t index = 0; index < jobs.size(); ++index)
      EXPECT_TRUE(same(actual[index], expected[index])) << index;
    EXPECT_GT(cramped.stats().preemptions, 0);
  }
}

TEST_P(Invariance, ASoakWithCancelsEndsEveryRequestAndLosesNothing) {
  constexpr int kPool = 6 * kPageTokens;
  const ModelSpec tiny = test::random_model({.sizes = {kVocabSize, 16, 16, 1, 1, 16, 1, kPool}});
  const std::vector<Job> jobs = mixed_jobs(42, 12);
  const std::vector<Completion> expected = alone(load({.prefix_cache = false}, tiny), jobs);

  Engine engine = load({.max_batch = 5, .kv_cache_tokens = kPool, .speculate = 3}, tiny);
  const auto heap_after = [&](int requests) {
    from_threads(8, requests, [&](int /*index*/, std::mt19937& random) {
      const size_t job = random() % jobs.size();
      Stream stream = engine.stream(jobs[job].prompt, jobs[job].params);
      if (random() % 3 == 0) {
        for (auto events = random() % 4; events > 0; --events) stream.next();
        stream.cancel();
      }
      EXPECT_TRUE(same_until_cancelled(stream.completion(), expected[job])) << job;
    });
    // It can start only once every page is back.
    const SamplingParams last{.max_tokens = 2};
    EXPECT_EQ(engine.complete(tokens(kPool - 2, 9), last).token_ids.size(), 2);
    return static_cast<int64_t>(mallinfo2().uordblks);
  };
  const int64_t early = heap_after(kSoakRequests / 10);
  EXPECT_LT(heap_after(kSoakRequests - kSoakRequests / 10) - early, 16 * kSoakRequests)
      << "bytes stayed behind";
}

INSTANTIATE_TEST_SUITE_P(Engine, Invariance, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return std::string(test.param); });

}  // namespace
}  // namespace warpfuse
