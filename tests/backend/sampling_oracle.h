// What the sampler should do, worked out by sorting and in double precision.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <vector>

#include "model/sampling.h"

namespace warpfuse::test {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Chance {
  int32_t token;
  double probability;
};

// Every token, best first. Those that the filters drop have probability 0.
std::vector<Chance> chances_of(const std::vector<float>& logits, const SamplerSettings& settings);

// Whether no draw is a dropped token and a chi-square test accepts them all.
testing::AssertionResult follow(const std::vector<int32_t>& draws,
                                const std::vector<Chance>& chances);

// A seed with which `token` wins the draw at position 0 unless a filter drops it.
uint64_t seed_favouring(int32_t token, const std::vector<float>& logits, float temperature);

}  // namespace warpfuse::test
