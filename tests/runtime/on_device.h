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

class OnDevice : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (gpu_index(GetParam()) && !nvidia_gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
  }

  static Engine load(const EngineOptions& options = {}, ModelSpec spec = small_model(),
                     std::optional<DrafterSpec> drafter = {}, const char* device = GetParam()) {
    std::unique_ptr<Device> chosen = choose_device({.device = device, .threads = 2});
    const BackendConfig config{.dtype = options.precision == "bf16" ? DType::kBF16 : DType::kF16,
                               .fp8_cache = options.kv_cache_dtype == "fp8"};
    test::skip_unless_it_runs(*chosen, make_plan(spec), config);
    return Engine(deploy({.spec = std::move(spec), .drafter = std::move(drafter)}, word_tokenizer(),
                         std::move(chosen), options));
  }
};

}  // namespace warpfuse
