// Every kind of model on every path: near the reference, and the same bits in any company.
#include "backend/fixture.h"

namespace warpfuse::test {
namespace {

using Stages = ModelTest;

TEST_P(Stages, FirstGeneratedRows) {
  expect_near_reference([](Driver& driver, const auto& step) {
    for (int row = 0; row < 10; ++row) step({generated(driver, 0, 1)});
  });
}

TEST_P(Stages, Prompt) {
  expect_near_reference([](Driver& driver, const auto& step) {
    step({prompt(driver, 1, 1)});
    step({prompt(driver, 0, 150)});
  });
}

TEST_P(Stages, GeneratedRowsCrossAPageEdge) {
  expect_near_reference([](Driver& driver, const auto& step) {
    step({prompt(driver, 0, kPageTokens - 3, Ask::kNothing)});
    for (int row = 0; row < 6; ++row) step({generated(driver, 0, 1)});
  });
}

TEST_P(Stages, ManyGeneratedRowsOfOneSequence) {
  expect_near_reference([](Driver& driver, const auto& step) {
    for (const int rows : {5, 32, 33, 45, 20}) step({generated(driver, 0, rows)});
  });
}

TEST_P(Stages, ManySequences) {
  expect_near_reference([](Driver& driver, const auto& step) {
    std::vector<Feed> feeds;
    for (int slot = 0; slot < 40; ++slot) feeds.push_back(prompt(driver, slot, 1 + slot % 4));
    step(feeds);
    for (const int sequences : {2, 8, 9, 17, 32, 40}) {
      feeds.clear();
      for (int slot = sequences - 1; slot >= 0; --slot) feeds.push_back(generated(driver, slot, 1));
      step(feeds);
    }
  });
}

TEST_P(Stages, PromptsAndGeneratedRowsInOneBatch) {
  expect_near_reference([](Driver& driver, const auto& step) {
    step({prompt(driver, 3, 9), generated(driver, 7, 2), prompt(driver, 1, 20, Ask::kNothing)});
    step({generated(driver, 3, 1), prompt(driver, 1, 13), generated(driver, 7, 3, Ask::kNothing),
          prompt(driver, kSlots - 1, 5), generated(driver, 0, 35)});
    step({generated(driver, 1, 1), prompt(driver, 7, 4), generated(driver, kSlots - 1, 1)});
  });
}

TEST_P(Stages, LongContext) {
  expect_near_reference([](Driver& driver, const auto& step) {
    step({prompt(driver, 0, 250)});
    step({generated(driver, 0, 12)});
    step({prompt(driver, 1, 3), prompt(driver, 0, 600)});
    step({prompt(driver, 0, 160)});
    for (int row = 0; row < 4; ++row) step({generated(driver, 0, 1)});  // over position 1024
    step({generated(driver, 1, 1), generated(driver, 0, 31)});
    step({prompt(driver, 0, 44)});
    step({generated(driver, 0, 1)});
  });
}

using Cuts = ModelTest;

TEST_P(Cuts, GeneratedRowHasTheSameBitsInAnyBatch) {
  constexpr int kContext = 300;
  const std::vector<int> batches = {1, 2, 3, 8, 9, 16, 17, 32, 33, 40, 4};
  Driver driver = load_model();
  const Answers alone =
      in_steps(driver, kContext, RowKind::kGenerated, std::vector(batches.size(), 1));

  for (int slot = 0; slot < kSlots; ++slot) driver.open(slot);
  driver.step({prompt(driver, 1, 140, Ask::kNothing), prompt(driver, 0, kContext, Ask::kNothing)});
  Answers among;
  for (const int rows : batches) {
    std::vector<Feed> feeds;
    for (int other = 1; other < rows; ++other) feeds.push_back(generated(driver, other, 1));
    feeds.insert(feeds.begin() + rows * 7 / 8, generated(driver, 0, 1));
    if (rows == batches.back()) feeds.insert(feeds.begin(), prompt(driver, kSlots - 1, 19));
    append(among, of_slot(driver.step(feeds), 0));
  }
  EXPECT_TRUE(identical(among, alone));
}

TEST_P(Cuts, GeneratedRowsHaveTheSameBitsHoweverTheyAreCut) {
  Driver driver = load_model();
  const auto cut = [&](const std::vector<int>& sizes) {
    return in_steps(driver, 2 * kPageTokens - 20, RowKind::kGenerated, sizes);
  };
  const Answers singly = cut(std::vector(40, 1));
  EXPECT_TRUE(identical(cut({2, 8, 9, 21}), singly));
  EXPECT_TRUE(identical(cut({40}), singly));
}

TEST_P(Cuts, PromptHasTheSameBitsHoweverItIsCut) {
  Driver driver = load_model();
  const Answers whole = in_steps(driver, 0, RowKind::kPrompt, {kCutRows});
  for (const std::vector<int>& sizes : prompt_cuts(driver))
    EXPECT_TRUE(identical(in_steps(driver, 0, RowKind::kPrompt, sizes), whole));

  for (const int slot : {0, 1, 2}) driver.open(slot);
  const Answers shared =
      driver.step({prompt(driver, 1, 37), generated(driver, 2, 1), prompt(driver, 0, kCutRows)});
  EXPECT_TRUE(identical(of_slot(shared, 0), whole)) << "beside other sequences";
}

INSTANTIATE_TEST_SUITE_P(, Stages, testing::ValuesIn(targets_with_models()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Cuts, testing::ValuesIn(targets_with_models()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Quantized, Stages, testing::ValuesIn(targets_with_quantized_models()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Quantized, Cuts, testing::ValuesIn(targets_with_quantized_models()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Fp8Cache, Cuts, testing::ValuesIn(fp8_cache_targets_with_models()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfuse::test
