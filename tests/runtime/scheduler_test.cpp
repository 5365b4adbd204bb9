// The scheduler, with no model and no thread.
#include "runtime/scheduler.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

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

  Scheduler scheduler_{
      {.max_context = kPages * kPageTokens, .slots = 3, .pages = kPages, .max_rows = 100}};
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
  add(10, 10);
  for (const auto& rows :
       std::vector<std::vector<size_t>>{{1, 99}, {1, 99}, {1, 52, 10}, {1, 1, 1}}) {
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
  EXPECT_EQ(scheduler_.free_pages(), kPages - 1);

  finish();
  scheduler_.admit();
  EXPECT_EQ(scheduler_.free_pages(), kPages);
  EXPECT_THAT(request->read(0, 9).results.token_ids, ElementsAre(kEos));
  EXPECT_TRUE(scheduler_.idle());
}

TEST_F(SchedulerTest, SmallRequestsDoNotOvertakeOneThatWaitsForPages) {
  const auto first = add(3, 50);
  add(3, kPages * kPageTokens - 3);
  add(4, 1);
  EXPECT_THAT(start(), ElementsAre(3));
  finish();
  first->cancel();
  EXPECT_THAT(start(), ElementsAre(3));
  EXPECT_EQ(scheduler_.free_pages(), 0);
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
  EXPECT_EQ(scheduler_.free_pages(), kPages);
}

TEST_F(SchedulerTest, EveryRequestEndsAndEveryPageComesBack) {
  std::mt19937 random(1);
  std::vector<std::shared_ptr<Request>> requests;
  while (requests.size() < 500 || !scheduler_.idle()) {
    if (requests.size() < 500 && random() % 4 == 0) {
      const int prompt_size = 2 + static_cast<int>(random() % 400);
      requests.push_back(random() % 5 == 0 ? add(prompt_size, prompt_size - 1, Goal::kScore)
                                           : add(prompt_size, static_cast<int>(random() % 40)));
    }
    if (random() % 8 == 0 && !requests.empty()) requests[random() % requests.size()]->cancel();
    const bool started = !start().empty();
    std::set<int32_t> pages;
    for (const Segment& segment : batch_.segments) {
      EXPECT_LE(segment.position + segment.tokens.size(), segment.pages.size() * kPageTokens);
      for (const int32_t page : segment.pages) EXPECT_TRUE(pages.insert(page).second);
    }
    if (scheduler_.steps_in_flight() > (started ? 1 : 0)) finish(random() % 30 == 0 ? kEos : 2);
  }
  for (const auto& request : requests) EXPECT_TRUE(request->ended());
  EXPECT_EQ(scheduler_.free_pages(), kPages);
}

}  // namespace
}  // namespace warpfuse
