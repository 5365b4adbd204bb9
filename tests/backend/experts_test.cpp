// Mixtures of experts: near the reference, and the same bits whatever the other rows choose.
#include <cmath>

#include "backend/fixture.h"
#include "support/float64_model.h"

namespace warpfuse::test {
namespace {

// What the reference should give for slot 0's first rows, and how firmly those chose.
Float64Result truth_of(const ModelSpec& spec, const Driver& driver, int rows) {
  return run_in_float64(spec, next_rows(driver, 0, RowKind::kPrompt, rows).tokens);
}

Answers with_logits(Answers answers, const Float64Result& truth) {
  for (Answer& answer : answers) {
    const std::vector<double>& logits = truth.logits[answer.position];
    answer.logits.assign(logits.begin(), logits.end());
  }
  return answers;
}

using Experts = ModelTest;

TEST_P(Experts, OneRow) {
  expect_near_reference([](Driver& driver, const auto& step) {
    for (int row = 0; row < 12; ++row) step({generated(driver, 0, 1)});
  });
}

TEST_P(Experts, GeneratedRows) {
  expect_near_reference([](Driver& driver, const auto& step) {
    for (const int sequences : {2, 3, 8, 9, 17, 33}) {
      std::vector<Feed> feeds;
      for (int slot = sequences - 1; slot >= 0; --slot) feeds.push_back(generated(driver, slot, 1));
      step(feeds);
    }
    step({generated(driver, 0, 70), generated(driver, 1, 100), generated(driver, 2, 100)});
  });
}

TEST_P(Experts, Prompts) {
  expect_near_reference([](Driver& driver, const auto& step) {
    step({prompt(driver, 1, 1)});
    step({prompt(driver, 2, 7, Ask::kNothing)});
    step({generated(driver, 1, 2), prompt(driver, 3, 65), generated(driver, 2, 1)});
    // Only the last row of these has the last layer's experts to run.
    step({prompt(driver, 4, 30, Ask::kDraw), prompt(driver, 0, 270)});
    step({generated(driver, 0, 1), generated(driver, 4, 1)});
  });
}

TEST_P(Experts, GeneratedRowHasTheSameBitsInAnyBatch) {
  const std::vector<int> others = {0, 1, 2, 7, 8, 16, 31, 32, 70, 270};
  Driver driver = load_model();
  const Answers alone = in_steps(driver, 5, RowKind::kGenerated, std::vector(others.size(), 1));
  EXPECT_TRUE(identical(in_steps(driver, 5, RowKind::kGenerated, {2, 8}), alone));

  driver.open(0);
  driver.step({prompt(driver, 0, 5, Ask::kNothing)});
  Answers among;
  for (const int rows : others) {
    std::vector<Feed> feeds;
    for (int slot = 1; slot <= std::min(rows, 10); ++slot) {
      driver.open(slot);
      feeds.push_back(generated(driver, slot, (rows + 10 - slot) / 10));
    }
    feeds.insert(feeds.begin() + std::ssize(feeds) * 2 / 3, generated(driver, 0, 1));
    append(among, of_slot(driver.step(feeds), 0));
  }
  EXPECT_TRUE(identical(among, alone));
  EXPECT_EQ(driver.allocations(), 0);
}

TEST_P(Experts, PromptHasTheSameBitsHoweverItIsCut) {
  Driver driver = load_model();
  const Answers whole = in_steps(driver, 0, RowKind::kPrompt, {kCutRows});
  EXPECT_TRUE(identical(in_steps(driver, 0, RowKind::kPrompt, prompt_cuts(driver).back()), whole));

  for (const int slot : {0, 1, 2}) driver.open(slot);
  const Answers fullest = driver.step({prompt(driver, 1, config().max_rows - kCutRows - 1),
                                       generated(driver, 2, 1), prompt(driver, 0, kCutRows)});
  EXPECT_TRUE(identical(of_slot(fullest, 0), whole)) << "beside other sequences";
  EXPECT_EQ(driver.allocations(), 0);
}

// Rounding to 16 bits moves a router's logit by about 0.01, so no back end may choose otherwise.
TEST(ExpertModels, ChooseByAWideMarginAndTheirReferenceMatchesFloat64) {
  constexpr int kRows = 30;
  std::vector<std::string> names = mixture_names();
  for (const std::string& name : quantized_mixture_names()) {
    if (!weights_of(name).type) names.push_back(name);
  }
  names.emplace_back("sinks");
  for (const std::string& name : names) {
    const ModelSpec spec = random_model(recipe_of(name));
    Driver reference = load_reference(spec);
    const Float64Result truth = truth_of(spec, reference, kRows);
    EXPECT_GT(truth.routing_margin, 0.25) << name;
    const Answers answers = in_steps(reference, 0, RowKind::kPrompt, {kRows});
    EXPECT_LT(Distance(answers, with_logits(answers, truth)).worst_row, 2e-6) << name;
  }
}

// Choices that a router is made to make.
class ExpertChoices : public BackendTest {
 protected:
  static constexpr int kRows = 300;

  // Every row has these logits in every layer.
  static ModelSpec routed_by(const std::vector<float>& logits, int chosen) {
    const auto experts = static_cast<int>(logits.size());
    const Sizes sizes{67, 64, 0, 1, 1, 32, experts > 64 ? 1 : 2, kMaxContext};
    Recipe recipe = mixtral_like(sizes, {experts, chosen, 16});
    recipe.other_biases = true;
    const ModelSpec spec = random_model(recipe);
    for (const LayerSpec& layer : spec.layers) {
      const Projection& router = layer.mixture->router;
      for (int expert = 0; expert < experts; ++expert) {
        set_element(router.bias, 0, expert, logits[expert]);
        for (int column = 0; column < sizes.hidden_size; ++column)
          set_element(router.weight.floats(), expert, column, 0);
      }
    }
    return spec;
  }

  // The first 20 rows are the same, whether they come singly, a few at a time or among hundreds.
  void expect_right_in_any_batch(const ModelSpec& spec) const {
    Driver driver = load(spec);
    const Float64Result truth = truth_of(spec, driver, kRows);
    for (const RowKind kind : {RowKind::kPrompt, RowKind::kGenerated}) {
      Answers many = in_steps(driver, 0, kind, {kRows});
      EXPECT_TRUE(near(many, with_logits(many, truth)));
      many.resize(20);
      EXPECT_TRUE(identical(in_steps(driver, 0, kind, {1, 1, 2, 7, 9}), many));
    }
  }
};

TEST_P(ExpertChoices, AllRowsMayChooseTheSameExpertsAndTheOthersPlayNoPart) {
  const ModelSpec spec = routed_by({0, -1, 1.5F, 0, 0.5F, 2}, 2);
  for (const LayerSpec& layer : spec.layers) {
    for (const int idle : {0, 1, 3, 4}) {
      const auto& [gate, up, down] = layer.mixture->experts[idle];
      for (const Projection& part : {gate, up, down}) {
        set_element(part.weight.floats(), 0, 0, NAN);
        set_element(part.bias, 0, 1, NAN);
      }
    }
  }
  expect_right_in_any_batch(spec);
}

TEST_P(ExpertChoices, ATieGoesToTheLowerIndex) {
  expect_right_in_any_batch(routed_by(std::vector<float>(7, 0), 3));
  expect_right_in_any_batch(routed_by({-3, -2, -3, -1, -2, -2, -1, -2}, 4));

  std::vector<float> logits(kMaxExperts, 0);
  for (int expert = 31; expert < kMaxExperts; expert += 32) logits[expert] = 1;
  logits[500] = logits[33] = 1.5F;
  expect_right_in_any_batch(routed_by(logits, 10));
}

TEST_P(ExpertChoices, LogitsMayLieBeyondTheRangeOfTheExponential) {
  expect_right_in_any_batch(routed_by({-200, 100, 0, 101, 99}, 2));
  expect_right_in_any_batch(routed_by({-200, -INFINITY, -121, -INFINITY, -120}, 4));
}

TEST_P(ExpertChoices, OneNanLogitSpoilsTheRow) {
  for (const std::vector<float>& logits :
       {std::vector<float>{NAN, 1, 2, 0}, {1, 2, 0, NAN}, {NAN, NAN, 1, NAN}}) {
    Driver driver = load(routed_by(logits, 2));
    for (const RowKind kind : {RowKind::kPrompt, RowKind::kGenerated}) {
      for (const Answer& answer : in_steps(driver, 0, kind, {1, 5, 40}))
        ASSERT_FALSE(answer.result.finite) << "position " << answer.position;
    }
  }
}

TEST_P(ExpertChoices, RowsWithNanLogitsHarmNoOthers) {
  for (const char* name : {"mixtral", "gptoss"}) {
    const ModelSpec spec = random_model(recipe_of(name));
    set_element(spec.token_embedding.floats(), 0, 3, NAN);
    Driver driver = load(spec);
    for (const RowKind kind : {RowKind::kPrompt, RowKind::kGenerated}) {
      for (const int rows : {1, 3, 30}) {
        const Answers alone = in_steps(driver, 0, kind, {rows});
        for (const int slot : {0, 1, 2}) driver.open(slot);
        const Answers all = driver.step(
            {{1, kind, std::vector(rows, 0)}, next_rows(driver, 0, kind, rows), {2, kind, {0}}});
        EXPECT_TRUE(identical(of_slot(all, 0), alone)) << name;
        for (const Answer& answer : all) EXPECT_EQ(answer.result.finite, answer.slot == 0) << name;
      }
    }
  }
}

TEST_P(ExpertChoices, ASinkMayTakeAllOfAHeadOrNothing) {
  const ModelSpec spec = random_model(recipe_of("sinks"));
  for (const LayerSpec& layer : spec.layers) {
    set_element(layer.sinks, 0, 1, 200);
    set_element(layer.sinks, 0, 4, -200);
  }
  expect_right_in_any_batch(spec);
}

INSTANTIATE_TEST_SUITE_P(, Experts, testing::ValuesIn(targets_with_mixtures()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, ExpertChoices, testing::ValuesIn(targets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfuse::test
