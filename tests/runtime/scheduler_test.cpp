// The scheduler, with no model and no thread.
#include "runtime/scheduler.h"

#include <gmock/gmock.h>

#include <array>
#include <functional>
#include <random>
#include <set>

#include "support/random_model.h"

namespace warpfuse {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class SchedulerTest : public testing::Test {
 protected:
  static constexpr int kPages = 6;
  static constexpr int32_t kEos = 9;

  std::shared_ptr<Request> add(int prompt_size, int results, Goal goal = Goal::kGenerate) {
    auto request = std::make_shared<Request>(Task{.goal = goal,
                                                  .prompt = TokenIds(prompt_size, 1),
                                                  .results = results,
                                                  .eos_tokens = {kEos}});
    RequestQueue arrivals{request};
    scheduler_.enqueue(arrivals);
    return request;
  }

  // Starts a step, and gives the rows of each segment.
  std::vector<size_t> start() {
    scheduler_.admit();
    batch_ = scheduler_.start_step();
    std::vector<size_t> rows;
    for (const Segment& segment : batch_.segments) rows.push_back(segment.tokens.size());
    return rows;
  }

  void finish(int32_t token = 2) {
    scheduler_.finish_step(std::vector(100, RowResult{.token = token, .finite = true}));
  }

  // Runs whole steps until `done`, and gives their number.
  template <class Done>
  int run_until(Done done) {
    int steps = 0;
    for (; !done() && steps < 10'000; ++steps) {
      if (!start().empty()) finish();
    }
    EXPECT_TRUE(done());
    return steps;
  }

  int free_pages() const {
    return kPages - static_cast<int>(scheduler_.stats().kv_cache_tokens_used / kPageTokens);
  }

  static BackendConfig config(int pages, int max_rows) {
    return {.max_context = pages * kPageTokens, .slots = 3, .pages = pages, .max_rows = max_rows};
  }

  Scheduler scheduler_{config(kPages, 100), std::array{0}, {}, std::identity()};
  Batch batch_;
};

TEST_F(SchedulerTest, ChunksAPromptAndSamplesOnlyItsLastRow) {
  add(150, 2);
  EXPECT_THAT(start(), ElementsAre(100));
  EXPECT_THAT(batch_.outputs, IsEmpty());
  finish();

  EXPECT_THAT(start(), ElementsAre(50));
  EXPECT_EQ(batch_.segments[0].position, 100);
  EXPECT_EQ(batch_.segments[0].kind, RowKind::kPrompt);
  ASSERT_EQ(batch_.outputs.size(), 1);
  EXPECT_EQ(batch_.outputs[0].row, 49);
  EXPECT_EQ(batch_.outputs[0].target, -1);

  EXPECT_THAT(start(), ElementsAre(1));
  EXPECT_EQ(batch_.segments[0].position, 150);
  EXPECT_EQ(batch_.segments[0].kind, RowKind::kGenerated);
  EXPECT_THAT(batch_.segments[0].tokens, ElementsAre(kSampledToken));
}

TEST_F(SchedulerTest, ALastChunkOfOneRowIsStillAPromptRow) {
  add(101, 1);
  start();
  EXPECT_THAT(start(), ElementsAre(1));
  EXPECT_EQ(batch_.segments[0].kind, RowKind::kPrompt);
}

TEST_F(SchedulerTest, ALongPromptDoesNotStallRunningRequests) {
  add(5, 10);
  start();
  finish();
  add(250, 10);
  add(200, 10);
  for (const auto& rows :
       std::vector<std::vector<size_t>>{{1, 99}, {1, 99}, {1, 52, 47}, {1, 1, 98}}) {
    EXPECT_EQ(start(), rows);
    finish();
  }
}

TEST_F(SchedulerTest, RequestsThatAreAwaitedTogetherDecodeOnceAllHaveTheirPrompts) {
  add(5, 10);
  add(50, 10)->turn.awaited_after = 1;
  add(200, 10);
  for (const auto& rows :
       std::vector<std::vector<size_t>>{{5, 50, 45}, {1, 99}, {1, 56}, {1, 1, 1}}) {
    EXPECT_EQ(start(), rows);
    finish();
  }
}

TEST_F(SchedulerTest, NeverRunsPastMaxTokens) {
  const auto request = add(3, 1);
  start();
  EXPECT_THAT(start(), IsEmpty());
  EXPECT_EQ(scheduler_.steps_in_flight(), 1);
  finish();
  EXPECT_EQ(request->read(0, 9).finish, FinishReason::kLength);
}

TEST_F(SchedulerTest, KeepsPagesUntilAStepThatRanAheadOfAStopIsDiscarded) {
  const auto request = add(3, 50);
  start();
  start();
  finish(kEos);
  scheduler_.admit();
  EXPECT_EQ(free_pages(), kPages - 1);

  finish();
  scheduler_.admit();
  EXPECT_EQ(free_pages(), kPages);
  EXPECT_THAT(request->read(0, 9).results.token_ids, ElementsAre(kEos));
  EXPECT_TRUE(scheduler_.idle());
}

TEST_F(SchedulerTest, RequestsThatCouldEachFillThePoolAllRun) {
  for (int count = 0; count < 3; ++count) add(3, kPages * kPageTokens - 3);
  EXPECT_THAT(start(), ElementsAre(3, 3, 3));
  EXPECT_EQ(free_pages(), kPages - 3);
}

TEST_F(SchedulerTest, AShortPromptSharesTheStepsOfALongOne) {
  add(400, 1);
  EXPECT_THAT(start(), ElementsAre(100));
  finish();
  add(70, 1);
  add(5, 1);
  EXPECT_THAT(start(), ElementsAre(50, 25, 5));
  finish();
  EXPECT_THAT(start(), ElementsAre(50, 45));
}

TEST_F(SchedulerTest, ShortRequestsPassALargeOneThatStillStartsInItsTurn) {
  const auto first = add(3, 50);
  const auto large = add(kPages * kPageTokens - 9, 9);
  const auto small = add(4, 2);
  EXPECT_EQ(run_until([&] { return small->ended(); }), 2);
  // Those that come later would keep a page for ever.
  const auto steps = run_until([&] {
    if (scheduler_.stats().waiting < 3) add(4, 100);
    return large->ended();
  });
  EXPECT_TRUE(first->ended());
  EXPECT_LT(steps, 50 + 2 * 8 + 9);
}

TEST_F(SchedulerTest, TheYoungestIsPreemptedAndReplaysWithoutOutputs) {
  const auto old = add(3, 500);
  const auto young = add(5, 500);
  run_until([&] { return scheduler_.stats().preemptions == 1; });
  const auto drawn = static_cast<int>(young->generated().size());
  EXPECT_EQ(5 + drawn - 1, 3 * kPageTokens);
  const auto small = add(4, 2);
  EXPECT_EQ(run_until([&] { return small->ended(); }), 2);
  run_until([&] { return old->ended(); });
  EXPECT_EQ(young->generated().size(), drawn);

  EXPECT_THAT(start(), ElementsAre(5));
  EXPECT_EQ(batch_.segments[0].kind, RowKind::kPrompt);
  for (int left = drawn; left > 0; left -= 100) {
    EXPECT_THAT(batch_.outputs, IsEmpty());
    finish();
    EXPECT_THAT(start(), ElementsAre(std::min(left, 100)));
    EXPECT_EQ(batch_.segments[0].kind, RowKind::kGenerated);
  }
  ASSERT_EQ(batch_.outputs.size(), 1);
  EXPECT_EQ(batch_.segments[0].position + batch_.outputs[0].row, 5 + drawn - 1);
}

// A GPU runs a step's generated rows before its prompt rows.
TEST_F(SchedulerTest, AReplayDecodesOnlyAfterTheStepThatWritesItsPrompt) {
  const Task task{.prompt = TokenIds(kPageTokens, 1), .results = 10, .shares_pages = true};
  RequestQueue arrivals{std::make_shared<Request>(task), std::make_shared<Request>(task)};
  for (int drawn = 0; drawn < 3; ++drawn)
    arrivals.back()->accept({.token = 2, .finite = true}, false);
  scheduler_.enqueue(arrivals);
  start();
  finish();
  ASSERT_EQ(start().size(), 2);
  for (const Segment& segment : batch_.segments) EXPECT_EQ(segment.kind, RowKind::kPrompt);
}

TEST_F(SchedulerTest, CancellingInTheQueueOrInPrefillStopsTheWork) {
  const auto running = add(700, 5);
  const auto queued = add(700, 5);
  start();
  running->cancel();
  queued->cancel();
  EXPECT_THAT(start(), IsEmpty());
  finish();
  scheduler_.admit();
  EXPECT_TRUE(scheduler_.idle());
  EXPECT_EQ(free_pages(), kPages);
}

TEST_F(SchedulerTest, EveryRequestEndsAndEveryPageComesBack) {
  std::mt19937 random(1);
  std::vector<std::shared_ptr<Request>> requests;
  while (requests.size() < 500 || !scheduler_.idle()) {
    if (requests.size() < 500 && random() % 4 == 0) {
      const int prompt_size = 2 + static_cast<int>(random() % 400);
      requests.push_back(random() % 5 == 0 ? add(prompt_size, prompt_size - 1, Goal::kScore)
                                           : add(prompt_size, static_cast<int>(random() % 300)));
    }
    if (random() % 80 == 0 && !requests.empty()) requests[random() % requests.size()]->cancel();
    const bool started = !start().empty();
    std::set<int32_t> pages;
    for (const Segment& segment : batch_.segments) {
      EXPECT_LE(segment.position + segment.tokens.size(), segment.tables[0].size() * kPageTokens);
      for (const int32_t page : segment.tables[0]) EXPECT_TRUE(pages.insert(page).second);
    }
    if (scheduler_.steps_in_flight() > (started ? 1 : 0)) finish(random() % 300 == 0 ? kEos : 2);
  }
  for (const auto& request : requests) EXPECT_TRUE(request->ended());
  EXPECT_EQ(free_pages(), kPages);
  EXPECT_GT(scheduler_.stats().preemptions, 0);
}

// A row takes 114,688 multiply-adds at the start, and 128 more for each position.
Plan paced_plan() {
  return make_plan(test::random_model({.sizes = {300, 64, 512, 1, 1, 64, 1, 4096}}));
}

TEST(PromptPace, AllowsFewerRowsDeepIntoAPromptButAlwaysSome) {
  const PromptPace pace(paced_plan(), 1100 * 114'688.0);
  EXPECT_EQ(pace.rows_at(0, RowKind::kPrompt), 1024);
  EXPECT_EQ(pace.rows_at(896, RowKind::kPrompt), 512);
  EXPECT_EQ(pace.rows_at(896, RowKind::kGenerated), 33);
  EXPECT_EQ(pace.rows_at(1 << 30, RowKind::kPrompt), 16);
}

TEST(PromptPace, CountsOnlyTheExpertsThatARowChooses) {
  const ModelSpec spec =
      test::random_model(test::mixtral_like({9, 64, 0, 1, 1, 64, 1, 64}, {16, 2, 32}));
  const double work = 64 * (4 * 64 + 16 + 2 * 3 * 32);  // attention, the router and two experts
  EXPECT_EQ(PromptPace(make_plan(spec), 100.5 * work).rows_at(0, RowKind::kPrompt), 100);
}

TEST(PromptPace, BindsOnlyWhileARequestDecodes) {
  Scheduler scheduler({.max_context = 4096, .slots = 2, .pages = 64, .max_rows = 500},
                      std::array{0}, {paced_plan(), 1}, std::identity());
  const auto rows_with = [&](int prompt_size) {
    RequestQueue arrivals{
        std::make_shared<Request>(Task{.prompt = TokenIds(prompt_size, 1), .results = 9})};
    scheduler.enqueue(arrivals);
    scheduler.admit();
    return scheduler.start_step().segments.back().tokens.size();
  };
  EXPECT_EQ(rows_with(400), 400);
  EXPECT_EQ(rows_with(400), 16);
}

TEST(PromptPace, LeavesAChunkEachToALongRecurrentPromptAndAShortOne) {
  Scheduler scheduler(
      {.max_context = 4096, .slots = 3, .pages = 64, .max_rows = 500, .state_pages = 2},
      std::array{0}, {paced_plan(), 1}, std::identity());
  const auto rows_with = [&](int prompt_size) {
    RequestQueue arrivals{
        std::make_shared<Request>(Task{.prompt = TokenIds(prompt_size, 1), .results = 9})};
    scheduler.enqueue(arrivals);
    scheduler.admit();
    std::vector<size_t> rows;
    for (const Segment& segment : scheduler.start_step().segments)
      rows.push_back(segment.tokens.size());
    scheduler.finish_step(std::vector(3, RowResult{.finite = true}));
    return rows;
  };
  EXPECT_THAT(rows_with(5), ElementsAre(5));
  EXPECT_THAT(rows_with(2000), ElementsAre(1, 128));
  EXPECT_THAT(rows_with(100), ElementsAre(1, 64, 64));
}

}  // namespace
}  // namespace warpfuse
