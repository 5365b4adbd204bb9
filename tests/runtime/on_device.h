// An Engine on each real back end, with a small random model.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <utility>

#include "cuda/runtime/cuda_device.h"
#include "runtime/deployment.h"
#include "runtime/options.h"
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
    return Engine(deploy({.spec = std::move(spec), .drafter = std::move(drafter)}, word_tokenizer(),
                         choose_device({.device = device, .threads = 2}), options));
  }
};

}  // namespace warpfuse
