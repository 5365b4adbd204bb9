// A sequence's pages, the pool that they come from, and the prefixes that it remembers.
#include "runtime/sequence_state.h"

#include <gmock/gmock.h>

#include <limits>
#include <utility>

namespace warpfuse {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// A page full of each token.
std::vector<int32_t> pages_of(std::initializer_list<int32_t> tokens) {
  std::vector<int32_t> all;
  for (const int32_t token : tokens) all.insert(all.end(), kPageTokens, token);
  return all;
}

struct Cache {
  explicit Cache(int limit, std::vector<int> group_windows = {0})
      : windows(std::move(group_windows)),
        config{.max_context = 4096, .pages = limit, .max_rows = kPageTokens},
        pool(config, [this](int pages) { return std::min(pages, memory); }) {}

  SequenceState sequence() { return {pool, windows, config}; }

  // Runs a prompt a page at a time, and gives the number of pages that it reused.
  int run(const std::vector<int32_t>& prompt) {
    SequenceState state = sequence();
    const int first = state.start(prompt, nullptr);
    for (int end = first + kPageTokens; end <= std::ssize(prompt); end += kPageTokens) {
      EXPECT_TRUE(state.grow(end));
      state.offer(std::span(prompt).first(end), /*spare=*/0);
      state.commit(end);
    }
    state.release();
    return first / kPageTokens;
  }

  int memory = std::numeric_limits<int>::max();  // in pages
  std::vector<int> windows;
  BackendConfig config;
  PagePool pool;
};

TEST(SequenceState, GetsEachPageOnceAndAllOrNothing) {
  Cache cache(4);
  SequenceState first = cache.sequence(), second = cache.sequence();
  ASSERT_TRUE(first.grow(2 * kPageTokens + 1));
  EXPECT_FALSE(second.grow(2 * kPageTokens));
  EXPECT_THAT(second.tables()[0], IsEmpty());
  ASSERT_TRUE(second.grow(1));
  EXPECT_THAT(first.tables()[0], ElementsAre(0, 1, 2));
  EXPECT_THAT(second.tables()[0], ElementsAre(3));

  first.roll_back(kPageTokens);
  ASSERT_TRUE(second.grow(2 * kPageTokens));
  EXPECT_THAT(first.tables()[0], ElementsAre(0));
  EXPECT_THAT(second.tables()[0], ElementsAre(3, 1));
}

TEST(PagePool, CountsPagesAtTheEdges) {
  EXPECT_EQ(pages_for(0), 0);
  EXPECT_EQ(pages_for(kPageTokens), 1);
  EXPECT_EQ(pages_for(kPageTokens + 1), 2);
  EXPECT_EQ(pages_for(std::numeric_limits<int64_t>::max()), int64_t{1} << 56);
}

TEST(PagePool, GrowsRatherThanEvictsUnlessTheDeviceRefuses) {
  Cache cache(20);
  cache.run(pages_of({1, 2}));
  cache.run(pages_of({3, 4}));
  EXPECT_EQ(cache.pool.size(), 4);
  cache.memory = 4;
  cache.run(pages_of({5, 6}));
  EXPECT_EQ(cache.pool.capacity(), 4);
  cache.memory = 20;
  EXPECT_EQ(cache.pool.capacity(), 20);
  EXPECT_EQ(cache.run(pages_of({3, 4})), 2);
  EXPECT_EQ(cache.run(pages_of({1, 2})), 0);
}

TEST(PagePool, APageIsReusedOnlyBehindTheSamePrefix) {
  Cache cache(20);
  EXPECT_EQ(cache.run(pages_of({1, 2, 3})), 0);
  EXPECT_EQ(cache.run(pages_of({1, 2, 3})), 3);
  EXPECT_EQ(cache.run(pages_of({1, 4, 3})), 1);
  EXPECT_EQ(cache.run(pages_of({2, 3})), 0);
  std::vector<int32_t> nearly = pages_of({1, 2});
  nearly.back() = 9;
  EXPECT_EQ(cache.run(nearly), 1);
  EXPECT_EQ(cache.pool.held(), 0);
}

TEST(PagePool, EvictsTheLeastRecentlyUsedFromItsEnd) {
  Cache cache(5);
  cache.run(pages_of({1, 2}));
  cache.run(pages_of({3, 4}));
  cache.run(pages_of({1, 2}));
  cache.run(pages_of({5, 6}));  // takes the unused page, and then that of 4
  EXPECT_EQ(cache.run(pages_of({1, 2})), 2);
  EXPECT_EQ(cache.run(pages_of({3, 4})), 1);
}

TEST(PagePool, SharedPagesCountOnceAndOutliveTheirFirstHolder) {
  const std::vector<int32_t> prompt = pages_of({1, 2, 3});
  Cache cache(5);
  SequenceState first = cache.sequence(), second = cache.sequence();
  ASSERT_TRUE(first.grow(4 * kPageTokens));
  EXPECT_EQ(second.start(prompt, nullptr), 0) << "nothing is written yet";
  first.offer(prompt, /*spare=*/0);
  EXPECT_EQ(second.start(prompt, nullptr), 3 * kPageTokens);
  ASSERT_TRUE(second.grow(4 * kPageTokens));
  EXPECT_THAT(second.tables()[0], ElementsAre(0, 1, 2, 4));

  first.release();
  EXPECT_EQ(cache.pool.held(), 4);
  second.release();
  EXPECT_EQ(cache.pool.held(), 0);
}

TEST(PagePool, WhatFollowedAnEvictedPageIsNotFoundBehindItsSuccessor) {
  Cache cache(4);
  SequenceState first = cache.sequence(), twin = cache.sequence();
  ASSERT_TRUE(first.grow(kPageTokens));
  first.offer(pages_of({1}), /*spare=*/0);
  // It writes the first page again, so that its second follows a page that it does not hold.
  ASSERT_TRUE(twin.grow(2 * kPageTokens));
  twin.offer(pages_of({1, 2}), /*spare=*/0);
  first.release();
  cache.run(pages_of({7, 8}));
  cache.run(pages_of({9, 10}));
  twin.release();
  EXPECT_EQ(cache.run(pages_of({9, 2})), 1);
}

TEST(PagePool, APageThatIsWrittenAgainReplacesItsFreeTwin) {
  Cache cache(3);
  cache.run(pages_of({1}));
  SequenceState twin = cache.sequence();
  ASSERT_TRUE(twin.grow(2 * kPageTokens));
  twin.offer(pages_of({1, 2}), /*spare=*/0);
  cache.run(pages_of({7}));
  twin.release();
  EXPECT_EQ(cache.run(pages_of({1, 2})), 2);
}

TEST(SequenceState, AWindowReleasesAPageOnceNoRowCanSeeIt) {
  Cache cache(100, {0, 10});
  SequenceState state = cache.sequence();
  EXPECT_EQ(state.pages_wanted(20 * kPageTokens), 20 + 3);
  ASSERT_TRUE(state.grow(2 * kPageTokens));
  state.commit(kPageTokens + 8);
  EXPECT_EQ(cache.pool.held(), 4);
  state.commit(kPageTokens + 9);
  EXPECT_EQ(cache.pool.held(), 3);
  EXPECT_EQ(state.pages_held(), 3);
  state.release();
  EXPECT_EQ(cache.pool.held(), 0);
}

TEST(SequenceState, AHitNeedsOnlyTheVisiblePagesOfAWindow) {
  Cache cache(6, {0, 100});
  cache.run(pages_of({1, 2, 3, 4}));  // evicts the window's pages of 1 and 2 on its way
  SequenceState state = cache.sequence();
  EXPECT_EQ(state.start(pages_of({1, 2, 3, 4}), nullptr), 4 * kPageTokens);
  EXPECT_EQ(cache.pool.held(), 5);
  EXPECT_EQ(state.start(pages_of({1, 2, 3, 9}), nullptr), 3 * kPageTokens);
  EXPECT_EQ(state.start(pages_of({1, 2, 9, 9}), nullptr), 0);
}

}  // namespace
}  // namespace warpfuse
