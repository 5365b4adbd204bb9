// What the tests of every back end share: devices, models and comparisons.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "backend/models.h"
#include "support/driver.h"

namespace warpfuse::test {

struct Target {
  std::string device;  // "cpu" or "cuda"
  DType dtype = DType::kF32;
  std::string model;  // for a test that runs on many
  bool fp8_cache = false;
};

// As in "cuda_fp16_llama", which also names the test.
std::ostream& operator<<(std::ostream& stream, const Target& target);

// Every device in every precision, and that on every model.
std::vector<Target> targets();
std::vector<Target> targets_with_models();

// The same where weights are quantised, which a GPU does not run in FP32. The CPU runs the same
// code in BF16 as in FP16.
std::vector<Target> quantized_targets();
std::vector<Target> targets_with_quantized_models();
std::vector<Target> targets_with_quantized_prompts();

// The same with a cache in FP8, which a GPU does not have in FP32 either.
std::vector<Target> fp8_cache_targets();
std::vector<Target> fp8_cache_targets_with_models();

// Every model with experts, in each precision that its weights allow.
std::vector<Target> targets_with_mixtures();

// Those of all four kinds whose model has a recurrent state.
std::vector<Target> recurrent_targets();

// Tells a target with an FP8 cache from the same without, where one suite has both.
std::string name_with_cache(const testing::TestParamInfo<Target>& test);

// The CPU's plain kernels in FP32. Random weights are exact in every precision, and all back ends
// make the same codes of them, so this is the truth for them all.
Driver load_reference(const ModelSpec& spec, const WeightRecipe& weights = {});
Driver load_reference(const Plan& plan);
// The plain kernels with the cache of `config`.
Driver load_twin(const ModelSpec& spec, const BackendConfig& config);

inline constexpr int kSlots = 48;

void append(Answers& all, Answers more);
Answers of_slot(const Answers& answers, int slot);

class BackendTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  const Device& device() const { return *device_; }
  BackendConfig config() const;
  Driver load(const ModelSpec& spec, const WeightRecipe& weights = {}) const {
    return {*device_, spec, config(), weights};
  }

  // Whether all logits are as near to the reference's as the precision allows.
  testing::AssertionResult near(const Answers& actual, const Answers& reference) const;

 private:
  std::unique_ptr<Device> device_;
};

// For targets that name a model.
class ModelTest : public BackendTest {
 protected:
  void SetUp() override;

  static const ModelSpec& model();
  const Plan& plan() const;
  Driver load_model() const { return {device(), plan(), config()}; }

  // Runs a script here and on the reference, whose answers are kept for the other precisions.
  template <class Script>
  void expect_near_reference(const Script& script) {
    const auto run = [&](Driver driver) {
      for (int slot = 0; slot < kSlots; ++slot) driver.open(slot);
      Answers answers;
      script(driver, [&](const std::vector<Feed>& feeds) { append(answers, driver.step(feeds)); });
      return answers;
    };
    static std::map<std::string, Answers> references;  // one for each type of script
    Answers& reference = references[GetParam().model];
    if (reference.empty()) reference = run(load_reference(plan()));
    EXPECT_TRUE(near(run(load_model()), reference));
  }
};

// Whether logits, tokens and log-probabilities have the same bits.
testing::AssertionResult identical(const Answers& actual, const Answers& expected);

// Root mean squares of the differences between logits. With a NaN, neither is finite.
struct Distance {
  Distance(const Answers& left, const Answers& right);

  double overall = 0;
  double worst_row = 0;
};

// With and without a rounding to 8 bits, of the cache or of the inputs.
struct RoundedAndNot {
  Answers rounded, unrounded;
};

// That rounding adds about as much noise as the reference's, and leaves the two about that close.
void expect_within_noise(const RoundedAndNot& actual, const RoundedAndNot& reference);

// The next tokens of a fixed text, a different one for each slot.
Feed next_rows(const Driver& driver, int slot, RowKind kind, int count, Ask ask = Ask::kLogits);

// Where a recurrent state takes no prompt rows they are generated ones, so a script suits any
// model.
inline Feed prompt(const Driver& driver, int slot, int count, Ask ask = Ask::kLogits) {
  const RowKind kind = driver.takes_prompt_rows(slot) ? RowKind::kPrompt : RowKind::kGenerated;
  return next_rows(driver, slot, kind, count, ask);
}

inline Feed generated(const Driver& driver, int slot, int count, Ask ask = Ask::kLogits) {
  return next_rows(driver, slot, RowKind::kGenerated, count, ask);
}

// Ways to cut a prompt of kCutRows rows that the driver's model allows.
inline constexpr int kCutRows = 330;
std::vector<std::vector<int>> prompt_cuts(const Driver& driver);

// The answers of slot 0, whose rows come in steps of these sizes after `context` prompt rows.
Answers in_steps(Driver& driver, int context, RowKind kind, const std::vector<int>& sizes);

}  // namespace warpfuse::test
