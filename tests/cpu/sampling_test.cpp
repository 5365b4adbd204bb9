// The sampler's passes over a vocabulary, against the plain ones.
#include <cmath>
#include <limits>

#include "cpu/kernel_test.h"

namespace warpfuse::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(Cutoff, RadixAgreesWithSorting) {
  constexpr float kMax = std::numeric_limits<float>::max();
  constexpr float kTiny = std::numeric_limits<float>::denorm_min();
  const float awkward[] = {0.0F,  -0.0F, kTiny,        -kTiny, kMax,
                           -kMax, 1,     1 + 0x1p-23F, -1,     -1 - 0x1p-12F};
  std::mt19937 random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<Candidate> candidates;
    uint64_t total = 0;
    for (const float score : normal_values(1 + trial % 60)) {
      const float close = 100 + score / 1000;
      candidates.push_back({trial % 3 == 0   ? awkward[random() % 10]
                            : trial % 3 == 1 ? close
                                             : score,
                            random() % 4});
      total += candidates.back().weight;
    }
    const uint64_t limit = 1 + random() % (total + 3);
    std::vector<Candidate> copy = candidates;
    ASSERT_EQ(cutoff_by_radix(candidates, limit), cutoff_by_sorting(copy, limit)) << trial;
  }
}

using Passes = KernelTest;

TEST_P(Passes, FindTheFirstPeakAndAnyScoreThatIsNotFinite) {
  for (int size = 1; size < 40; ++size) {
    for (int token = 0; token < size; ++token) {
      std::vector<float> scores(size, -5);
      scores[token] = scores.back() = -4;
      const Peak peak = kernels().find_peak(scores);
      ASSERT_TRUE(peak.token == token && peak.finite) << token << " of " << size;
      ASSERT_EQ(kernels().find_at_least(scores, 0, -4), token);
      ASSERT_EQ(kernels().find_at_least(scores, token, -3), size);
      for (const float poison : {std::nanf(""), kInfinity, -kInfinity}) {
        scores[token] = poison;
        const Peak spoilt = kernels().find_peak(scores);
        ASSERT_TRUE(!spoilt.finite && spoilt.token >= 0 && spoilt.token < size);
      }
    }
  }
}

TEST_P(Passes, SumExponentialsAndMasses) {
  for (const int size : {1, 37, 5003}) {
    std::vector<float> scores = normal_values(size);
    for (float& score : scores) score *= 6;
    const float best = std::ranges::max(scores);
    EXPECT_NEAR(
        kernels().sum_exponentials(scores, best) / kReferenceKernels.sum_exponentials(scores, best),
        1, 1e-6);

    const Candidates candidates{scores, std::min(best, -3.0F), best, 1.3F};
    std::vector<float> fast(size);
    std::vector<float> exact(size);
    uint64_t total = kernels().fill_masses(candidates, fast.data());
    kReferenceKernels.fill_masses(candidates, exact.data());
    for (int token = 0; token < size; ++token) {
      ASSERT_NEAR(fast[token], exact[token], 1 + 3e-7 * exact[token]);
      total -= static_cast<uint64_t>(fast[token]);
    }
    EXPECT_EQ(total, 0);
  }
}

TEST_P(Passes, SkipNoTokenThatWouldWinTheRace) {
  std::vector<float> scores = normal_values(203);
  scores[0] = scores[77] = -kInfinity;
  for (int trial = 0; trial < 3000; ++trial) {
    Candidates candidates{.scores = scores, .best = std::ranges::max(scores)};
    candidates.temperature = std::array{1e-30F, 0.1F, 1.0F, 1e30F}[trial % 4];
    if (trial % 3 == 0) candidates.lowest = 0.5F;
    const float lowest_tempered = trial % 5 == 0 ? -1.5F : -kInfinity;
    const uint64_t key = draw_key(1, trial);
    ASSERT_EQ(kernels().gumbel_max(candidates, lowest_tempered, key),
              kReferenceKernels.gumbel_max(candidates, lowest_tempered, key))
        << trial;
  }
}

INSTANTIATE_TEST_SUITE_P(, Passes, KernelTest::names(), KernelTest::label);

}  // namespace
}  // namespace warpfuse::cpu
