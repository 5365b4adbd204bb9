// A GPU, if there is one, and a short run that reaches every kernel.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "core/error.h"
#include "cuda/runtime/cuda_device.h"
#include "support/driver.h"
#include "support/random_model.h"

namespace warpfuse::test {

class CudaTest : public testing::Test {
 protected:
  static constexpr int kSlots = 12;

  // A GPU that is present but unusable fails the test.
  void SetUp() override {
    if (!nvidia_gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
  }

  static Sizes sizes_with(int head_size) {
    return {.vocab_size = 2500,
            .hidden_size = 576,
            .mlp_size = 1100,
            .heads = 6,
            .kv_heads = 2,
            .head_size = head_size,
            .layers = 2,
            .max_positions = 512};
  }

  static std::vector<DType> sixteen_bit_types() {
    if (!open_cuda_device(0)->has_bf16()) return {DType::kF16};
    return {DType::kF16, DType::kBF16};
  }

  static BackendConfig config(DType dtype = DType::kF16) {
    return {.dtype = dtype, .max_context = 512, .slots = kSlots, .pages = 24, .max_rows = 384};
  }

  // A prompt of two splits, then steps of 1, 3 and kSlots rows. Gives the generated rows' logits.
  static std::vector<float> exercise(Driver& driver) {
    std::vector<Feed> prompts;
    for (int slot = 0; slot < kSlots; ++slot) {
      driver.open(slot,
                  {.temperature = 0.8F,
                   .top_k = 900,
                   .top_p = 0.9F,
                   .repetition_penalty = 1.1F,
                   .logprobs = 2},
                  {{7, 0.5F}});
      const auto prompt = random_tokens(slot == 0 ? 270 : 1 + slot, driver.vocab_size(), slot);
      prompts.push_back({slot, RowKind::kPrompt, prompt, Ask::kDraw});
    }
    driver.step(prompts);
    std::vector<float> logits;
    for (const int rows : {1, 3, 1, kSlots, 1}) {
      std::vector<Feed> feeds;
      for (int slot = 0; slot < rows; ++slot) {
        feeds.push_back({slot, RowKind::kGenerated, {kSampledToken}, Ask::kDrawLogits});
      }
      for (const Answer& answer : driver.step(feeds)) {
        EXPECT_TRUE(answer.result.finite);
        logits.insert(logits.end(), answer.logits.begin(), answer.logits.end());
      }
    }
    return logits;
  }
};

}  // namespace warpfuse::test
