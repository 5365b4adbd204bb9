// What the tests of every back end share: devices, models and comparisons.
#pragma once

#include <gtest/gtest.h>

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

// The same where weights are quantised, which a GPU does not run in FP32.
std::vector<Target> quantized_targets();
std::vector<Target> targets_with_quantized_models();
std::vector<Target> targets_with_quantized_prompts();

// The same with a cache in FP8, which a GPU does not have in FP32 either.
std::vector<Target> fp8_cache_targets();
std::vector<Target> fp8_cache_targets_with_models();

// The CPU's plain kernels in FP32. Random weights are exact in every precision, and all back ends
// make the same codes of them, so this is the truth for them all.
Driver load_reference(const ModelSpec& spec, const WeightRecipe& weights = {});
Driver load_reference(const Plan& plan);
// The plain kernels with the cache of `config`.
Driver load_twin(const ModelSpec& spec, const BackendConfig& config);

inline constexpr int kSlots = 48;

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

// Whether logits, tokens and log-probabilities have the same bits.
testing::AssertionResult identical(const Answers& actual, const Answers& expected);

// Root mean squares of the differences between logits. A NaN makes `overall` one too.
struct Distance {
  Distance(const Answers& left, const Answers& right);

  double overall = 0;
  double worst_row = 0;
};

// The next tokens of a fixed text, a different one for each slot.
Feed next_rows(const Driver& driver, int slot, RowKind kind, int count, Ask ask = Ask::kLogits);

inline Feed prompt(const Driver& driver, int slot, int count, Ask ask = Ask::kLogits) {
  return next_rows(driver, slot, RowKind::kPrompt, count, ask);
}

inline Feed generated(const Driver& driver, int slot, int count, Ask ask = Ask::kLogits) {
  return next_rows(driver, slot, RowKind::kGenerated, count, ask);
}

void append(Answers& all, Answers more);
Answers of_slot(const Answers& answers, int slot);

}  // namespace warpfuse::test
