// An Engine on each real back end, with a small random model.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <utility>

#include "cuda/runtime/cuda_device.h"
#include "runtime/deployment.h"
#include "runtime/options.h"
#include "support/driver.h"
#include "support/random_model.h"
#include "word_tokenizer.h"

namespace warpfuse {

inline constexpr int kVocabSize = 300;  // more than the tokenizer has

inline TokenIds tokens(int count, int seed) { return test::random_tokens(count, kVocabSize, seed); }

inline ModelSpec small_model() {
  test::Recipe recipe;
  recipe.sizes.vocab_size = kVocabSize;
  return test::random_model(recipe);
}

// A real device, on which the loop does or does not submit a step while the one before it runs.
class PacedDevice final : public Device {
 public:
  PacedDevice(std::unique_ptr<Device> real, bool runs_ahead)
      : real_(std::move(real)), runs_ahead_(runs_ahead) {}

  bool asynchronous() const override { return runs_ahead_; }

  std::string name() const override { return real_->name(); }
  std::string description() const override { return real_->description(); }
  size_t free_bytes() const override { return real_->free_bytes(); }
  bool has_bf16() const override { return real_->has_bf16(); }
  bool quantizes_inputs() const override { return real_->quantizes_inputs(); }
  std::optional<std::string> lacks(const Plan& plan, const BackendConfig& config) const override {
    return real_->lacks(plan, config);
  }
  bool holds(WeightFormat format) const override { return real_->holds(format); }
  std::optional<double> own_bits(WeightFormat format) const override {
    return real_->own_bits(format);
  }
  double prompt_work_per_step() const override { return real_->prompt_work_per_step(); }
  double cost_of_row() const override { return real_->cost_of_row(); }
  double measure_bandwidth() const override { return real_->measure_bandwidth(); }
  int state_pages(const Plan& plan, const BackendConfig& config) const override {
    return real_->state_pages(plan, config);
  }
  MemoryUse memory_for(const Plan& plan, const BackendConfig& config) const override {
    return real_->memory_for(plan, config);
  }
  std::unique_ptr<Backend> load(const Plan& plan, const BackendConfig& config) const override {
    return real_->load(plan, config);
  }

 private:
  std::unique_ptr<Device> real_;
  bool runs_ahead_;
};

class OnDevice : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (gpu_index(GetParam()) && !nvidia_gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
  }

  static Engine load(const EngineOptions& options = {}, ModelSpec spec = small_model(),
                     std::optional<DrafterSpec> drafter = {}, const char* device = GetParam(),
                     std::optional<bool> runs_ahead = {}) {
    std::unique_ptr<Device> chosen = choose_device({.device = device, .threads = 2});
    const BackendConfig config{.dtype = options.precision == "bf16" ? DType::kBF16 : DType::kF16,
                               .fp8_cache = options.kv_cache_dtype == "fp8"};
    test::skip_unless_it_runs(*chosen, make_plan(spec), config);
    if (runs_ahead) chosen = std::make_unique<PacedDevice>(std::move(chosen), *runs_ahead);
    return Engine(deploy({.spec = std::move(spec), .drafter = std::move(drafter)}, word_tokenizer(),
                         std::move(chosen), options));
  }
};

}  // namespace warpfuse
