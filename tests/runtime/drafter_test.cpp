#include "runtime/drafter.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

namespace warpfuse {
namespace {

using testing::ElementsAre;

Drafter after(const std::vector<int32_t>& tokens) { return {tokens, 200}; }

TEST(Drafter, NeedsThreeTokensThatCameUpBefore) {
  for (const auto& tokens :
       std::vector<std::vector<int32_t>>{{3}, {1, 2, 3}, {9, 2, 3, 4, 1, 2, 3}}) {
    const Drafter drafter = after(tokens);
    EXPECT_FALSE(drafter.has_draft());
    EXPECT_THAT(drafter.next_rows(8), ElementsAre(3));
  }
}

TEST(Drafter, ContinuesTheLatestOccurrenceWithinTheLimit) {
  const Drafter drafter = after({1, 2, 3, 4, 5, 0, 1, 2, 3, 6, 7, 8, 9, 1, 2, 3});
  EXPECT_THAT(drafter.next_rows(8), ElementsAre(3, 6, 7, 8));
  EXPECT_THAT(drafter.next_rows(1), ElementsAre(3, 6));
  EXPECT_THAT(drafter.next_rows(0), ElementsAre(3));
}

TEST(Drafter, StaysWithItsSourceWhileThatAgrees) {
  const Drafter drafter = after({10, 11, 12, 1, 2, 3, 4, 0, 1, 2, 3, 5, 0, 10, 11, 12, 1, 2, 3});
  EXPECT_THAT(drafter.next_rows(1), ElementsAre(3, 4));
}

TEST(Drafter, AsksForLongerAgreementAfterMissesAndLessAfterHits) {
  std::vector<int32_t> passage(60);
  std::iota(passage.begin(), passage.end(), 0);
  const auto tokens_until_a_draft = [&](int misses, int hits) {
    Drafter drafter = after(passage);
    for (int miss = 0; miss < misses; ++miss) drafter.learn(1, 4);
    for (int hit = 0; hit < hits; ++hit) drafter.learn(4, 4);
    int count = 0;
    while (!drafter.has_draft()) drafter.push(passage.at(count++));
    return count;
  };
  EXPECT_EQ(tokens_until_a_draft(0, 0), 3);
  EXPECT_EQ(tokens_until_a_draft(2, 0), 12);
  EXPECT_EQ(tokens_until_a_draft(99, 0), 32);
  EXPECT_EQ(tokens_until_a_draft(2, 9), 3);
}

TEST(Drafter, EveryDraftFollowsAnEarlierCopyOfTheLatestTokens) {
  std::mt19937 random(1);
  std::vector<int32_t> tokens{0};
  Drafter drafter(tokens, 3000);
  int drafts = 0;
  while (tokens.size() < 3000) {
    drafter.push(tokens.emplace_back(random() % 5));
    const auto rows = drafter.next_rows(31);
    ASSERT_EQ(rows.front(), tokens.back());
    if (rows.size() == 1) continue;
    std::vector<int32_t> passage(tokens.end() - 3, tokens.end() - 1);
    passage.insert(passage.end(), rows.begin(), rows.end());
    ASSERT_FALSE(std::ranges::search(tokens, passage).empty());
    ++drafts;
  }
  EXPECT_GT(drafts, 2000);
}

}  // namespace
}  // namespace warpfuse
