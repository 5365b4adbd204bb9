#include "cpu/cutoff.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>

namespace warpfuse::cpu {
namespace {

constexpr int kDigitBits = 11;
constexpr uint32_t kDigits = 1U << kDigitBits;

// Grows as the score falls. Adding 0 makes the two zeros one.
uint32_t rank_of(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);
  return score < 0 ? bits : bits ^ 0x7fffffffU;
}

}  // namespace

float cutoff_by_sorting(std::span<Candidate> candidates, uint64_t limit) {
  std::ranges::sort(candidates, std::greater{}, &Candidate::score);
  uint64_t weight = 0;
  for (const Candidate& candidate : candidates) {
    weight += candidate.weight;
    if (weight >= limit) return candidate.score;
  }
  return candidates.back().score;
}

// Each round finds the next digit of the answer's rank and drops the candidates with another.
float cutoff_by_radix(std::span<Candidate> candidates, uint64_t limit) {
  for (const int shift : {32 - kDigitBits, 32 - 2 * kDigitBits, 0}) {
    const auto digit_of = [shift](const Candidate& candidate) {
      return (rank_of(candidate.score) >> shift) % kDigits;
    };
    std::array<uint64_t, kDigits> weights{};
    uint32_t last = 0;
    for (const Candidate& candidate : candidates) {
      weights[digit_of(candidate)] += candidate.weight;
      last = std::max(last, digit_of(candidate));
    }
    uint32_t digit = 0;
    while (digit < last && weights[digit] < limit) limit -= weights[digit++];
    const auto end = std::remove_if(candidates.begin(), candidates.end(),
                                    [&](const Candidate& each) { return digit_of(each) != digit; });
    candidates = {candidates.begin(), end};
  }
  return candidates.front().score;
}

}  // namespace warpfuse::cpu
