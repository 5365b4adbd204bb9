// The pool of pages, and the prefixes that it remembers.
#include "runtime/page_pool.h"

#include <gmock/gmock.h>

#include <limits>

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

// Runs a prompt from start to end, and gives the number of pages that it reused.
int run(PagePool& pool, const std::vector<int32_t>& prompt) {
  HeldPages table;
  EXPECT_TRUE(pool.take(pages_for<int>(prompt.size()), prompt, table));
  const int reused = table.shared;
  pool.offer(prompt, table);
  pool.give_back(table);
  return reused;
}

TEST(PagePool, HandsOutEachPageOnceAndAllOrNothing) {
  PagePool pool(4);
  HeldPages first, second, third;
  ASSERT_TRUE(pool.take(3, {}, first));
  EXPECT_FALSE(pool.take(2, {}, second));
  EXPECT_THAT(second.pages, IsEmpty());
  ASSERT_TRUE(pool.take(1, {}, second));
  EXPECT_THAT(first.pages, ElementsAre(0, 1, 2));
  EXPECT_THAT(second.pages, ElementsAre(3));

  pool.give_back(first);
  EXPECT_THAT(first.pages, IsEmpty());
  ASSERT_TRUE(pool.take(2, {}, third));
  EXPECT_THAT(third.pages, ElementsAre(0, 1));
  EXPECT_EQ(pool.free_pages(), 1);
}

TEST(PagePool, CountsPagesAtTheEdges) {
  EXPECT_EQ(pages_for(0), 0);
  EXPECT_EQ(pages_for(kPageTokens), 1);
  EXPECT_EQ(pages_for(kPageTokens + 1), 2);
  EXPECT_EQ(pages_for(std::numeric_limits<int64_t>::max()), int64_t{1} << 56);
}

TEST(PagePool, APageIsReusedOnlyBehindTheSamePrefix) {
  PagePool pool(20);
  EXPECT_EQ(run(pool, pages_of({1, 2, 3})), 0);
  EXPECT_EQ(run(pool, pages_of({1, 2, 3})), 3);
  EXPECT_EQ(run(pool, pages_of({1, 4, 3})), 1);
  EXPECT_EQ(run(pool, pages_of({2, 3})), 0);
  std::vector<int32_t> nearly = pages_of({1, 2});
  nearly.back() = 9;
  EXPECT_EQ(run(pool, nearly), 1);
  EXPECT_EQ(pool.free_pages(), 20);
}

TEST(PagePool, EvictsTheLeastRecentlyUsedFromItsEnd) {
  PagePool pool(5);
  run(pool, pages_of({1, 2}));
  run(pool, pages_of({3, 4}));
  run(pool, pages_of({1, 2}));
  run(pool, pages_of({5, 6}));  // takes the unused page, and then that of 4
  EXPECT_EQ(run(pool, pages_of({1, 2})), 2);
  EXPECT_EQ(run(pool, pages_of({3, 4})), 1);
}

TEST(PagePool, SharedPagesCountOnceAndOutliveTheirFirstHolder) {
  const std::vector<int32_t> prompt = pages_of({1, 2, 3});
  PagePool pool(5);
  HeldPages first, second, third;
  ASSERT_TRUE(pool.take(4, prompt, first));
  EXPECT_FALSE(pool.take(4, prompt, second)) << "nothing is written yet";
  pool.offer(prompt, first);
  ASSERT_TRUE(pool.take(4, prompt, second));
  EXPECT_THAT(second.pages, ElementsAre(0, 1, 2, 4));

  pool.give_back(first);
  EXPECT_FALSE(pool.take(2, {}, third));
  pool.give_back(second);
  EXPECT_EQ(pool.free_pages(), 5);
}

TEST(PagePool, ATableTradesItsPagesForThoseWrittenSinceItTookThem) {
  const std::vector<int32_t> prompt = pages_of({1, 2});
  PagePool pool(6);
  HeldPages first, second;
  ASSERT_TRUE(pool.take(3, prompt, first));
  ASSERT_TRUE(pool.take(3, prompt, second));
  pool.offer(std::span(prompt).first(2 * kPageTokens - 1), first);
  pool.reuse(prompt, second);
  EXPECT_THAT(second.pages, ElementsAre(0, 4, 5));
  EXPECT_EQ(pool.free_pages(), 1);
}

TEST(PagePool, WhatFollowedAnEvictedPageIsNotFoundBehindItsSuccessor) {
  const std::vector<int32_t> prompt = pages_of({1, 2});
  PagePool pool(4);
  run(pool, pages_of({1}));
  HeldPages twin;  // writes the first page again, so that its second follows a page that is free
  ASSERT_TRUE(pool.take(2, {}, twin));
  pool.offer(prompt, twin);
  run(pool, pages_of({7, 8}));
  run(pool, pages_of({9, 10}));
  pool.give_back(twin);
  EXPECT_EQ(run(pool, pages_of({9, 2})), 1);
}

}  // namespace
}  // namespace warpfuse
