// Asking a fake device's engine what its prefix cache has.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "fake_device.h"

namespace warpfuse {

inline TokenIds joined(TokenIds first, const TokenIds& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Also checks the output, which depends on every token in the request's pages.
inline int cached_tokens(Engine& engine, const TokenIds& prompt, const std::string& salt = "") {
  const Completion completion = engine.complete(prompt, {.max_tokens = 3, .cache_salt = salt});
  EXPECT_EQ(completion.token_ids, FakeModel::continuation(prompt, 3));
  return completion.cached_tokens;
}

inline int prompt_rows(const FakeModel& model) {
  int rows = 0;
  for (const FakeModel::StepRows& step : model.step_rows) rows += step.prompt;
  return rows;
}

}  // namespace warpfuse
