#include "runtime/speculation/lookup.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

namespace warpfuse {
namespace {

using testing::ElementsAre;

class LookupTest : public testing::Test {
 protected:
  void start(std::vector<int32_t> prompt) {
    prompt_ = std::move(prompt);
    output_.clear();
    lookup_ = Lookup(table_);
  }

  std::vector<int32_t> draft() {
    const TokenHistory history{prompt_, output_};
    lookup_.read(history);
    std::vector<int32_t> tokens;
    while (std::ssize(tokens) < lookup_.available())
      tokens.push_back(history[lookup_.source() + tokens.size()]);
    return tokens;
  }

  std::vector<int32_t> table_ = std::vector<int32_t>(1024);
  std::vector<int32_t> prompt_, output_;
  Lookup lookup_;
};

TEST_F(LookupTest, NeedsThreeTokensThatCameUpBeforeInThisSequence) {
  for (const std::vector<int32_t>& tokens :
       {std::vector{3}, {1, 2, 3}, {9, 2, 3, 4, 1, 2, 3}, {0, 0, 0, 0, 1, 2, 3}}) {
    start(tokens);
    EXPECT_THAT(draft(), ElementsAre());
  }
}

TEST_F(LookupTest, ContinuesTheLatestOccurrenceForAsLongAsTheyAgreed) {
  start({1, 2, 3, 4, 5, 0, 1, 2, 3, 6, 7, 8, 9, 1, 2, 3});
  EXPECT_THAT(draft(), ElementsAre(6, 7, 8));
}

TEST_F(LookupTest, StaysWithItsSourceWhileThatAgrees) {
  start({10, 11, 12, 1, 2, 3, 4, 0, 1, 2, 3, 5, 0, 10, 11, 12, 1, 2, 3});
  EXPECT_EQ(draft().front(), 4);
}

TEST_F(LookupTest, AsksForLongerAgreementAfterMissesAndLessAfterHits) {
  std::vector<int32_t> passage(60);
  std::iota(passage.begin(), passage.end(), 0);
  const auto tokens_until_a_draft = [&](int misses, int hits) {
    start(passage);
    for (int miss = 0; miss < misses; ++miss) lookup_.learn(1, 4);
    for (int hit = 0; hit < hits; ++hit) lookup_.learn(4, 4);
    while (draft().empty()) output_.push_back(passage.at(output_.size()));
    return output_.size();
  };
  EXPECT_EQ(tokens_until_a_draft(0, 0), 3);
  EXPECT_EQ(tokens_until_a_draft(2, 0), 12);
  EXPECT_EQ(tokens_until_a_draft(99, 0), 32);
  EXPECT_EQ(tokens_until_a_draft(2, 9), 3);
}

TEST_F(LookupTest, EveryDraftFollowsAnEarlierCopyOfTheLatestTokens) {
  std::mt19937 random(1);
  start({});
  int drafts = 0;
  while (output_.size() < 3000) {
    output_.push_back(random() % 5);
    std::vector<int32_t> passage = draft();
    if (passage.empty()) continue;
    passage.insert(passage.begin(), output_.end() - 3, output_.end());
    ASSERT_FALSE(std::ranges::search(output_, passage).empty());
    ++drafts;
  }
  EXPECT_GT(drafts, 2000);
}

}  // namespace
}  // namespace warpfuse
