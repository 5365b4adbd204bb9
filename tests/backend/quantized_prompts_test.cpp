// Prompt rows that quantise their inputs: near the reference, and the same bits in any company.
#include <map>
#include <string>

#include "backend/fixture.h"
#include "core/error.h"

namespace warpfuse::test {
namespace {

enum class Weights : uint8_t { kOfDecode, kOfPrompts };

// A plan in which every row multiplies those weights, with its inputs as they are.
Plan with_exact_inputs(Plan plan, Weights weights) {
  for (Stage& stage : plan.layers()) {
    auto* linear = std::get_if<Linear>(&stage);
    if (linear == nullptr) continue;
    if (linear->prefill_copy && weights == Weights::kOfPrompts) {
      linear->encoding = *linear->prefill_copy;
    }
    linear->prefill_quantizer = {};
    linear->prefill_copy.reset();
  }
  return plan;
}

class QuantizedPrompts : public ModelTest {
 protected:
  Driver load_plan(const Plan& plan) const { return {device(), plan, config()}; }
};

// Two correct back ends round some inputs to different levels, since what comes before differs in
// its last bits. At worst their noises are independent, and √2 times one of them apart.
TEST_P(QuantizedPrompts, AreAsNearTheReferenceAsItsOwnNoiseAllows) {
  const auto run = [](Driver driver) {
    for (const int slot : {0, 1}) driver.open(slot);
    Answers answers = driver.step({prompt(driver, 1, 1)});
    append(answers, driver.step({prompt(driver, 1, 6), prompt(driver, 0, 133)}));
    return answers;
  };
  const Plan exact_plan = with_exact_inputs(plan(), Weights::kOfPrompts);
  static std::map<std::string, std::pair<Answers, Answers>> references;
  auto& [twin, twin_exact] = references[GetParam().model];
  if (twin.empty()) {
    twin = run(load_reference(plan()));
    twin_exact = run(load_reference(exact_plan));
  }
  const Answers actual = run(load_model());
  const Answers exact = run(load_plan(exact_plan));
  ASSERT_TRUE(near(exact, twin_exact));
  expect_within_noise({actual, exact}, {twin, twin_exact});
}

TEST_P(QuantizedPrompts, HaveTheSameBitsHoweverTheyAreCutAndWhateverIsBesideThem) {
  Driver driver = load_model();
  const Answers whole = in_steps(driver, 0, RowKind::kPrompt, {kCutRows});
  for (const std::vector<int>& sizes : prompt_cuts(driver))
    EXPECT_TRUE(identical(in_steps(driver, 0, RowKind::kPrompt, sizes), whole));

  for (const int slot : {0, 1, 2, 3}) driver.open(slot);
  const Answers shared = driver.step({prompt(driver, 1, 37), generated(driver, 2, 1),
                                      prompt(driver, 0, kCutRows), generated(driver, 3, 2)});
  EXPECT_TRUE(identical(of_slot(shared, 0), whole)) << "beside other sequences";
  EXPECT_EQ(driver.allocations(), 0);
}

TEST_P(QuantizedPrompts, LeaveGeneratedRowsExact) {
  const auto run = [](Driver driver) {
    for (const int slot : {0, 1, 2}) driver.open(slot);
    Answers answers = driver.step({generated(driver, 0, 1)});
    append(answers, driver.step({generated(driver, 0, 35)}));
    append(answers,
           driver.step({prompt(driver, 1, 9), generated(driver, 0, 2), prompt(driver, 2, 3)}));
    return of_slot(answers, 0);
  };
  EXPECT_TRUE(
      identical(run(load_model()), run(load_plan(with_exact_inputs(plan(), Weights::kOfDecode)))));
}

INSTANTIATE_TEST_SUITE_P(, QuantizedPrompts, testing::ValuesIn(targets_with_quantized_prompts()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfuse::test
