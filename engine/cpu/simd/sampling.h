// The sampler's passes over a vocabulary.
#pragma once

#include "cpu/simd/vectors.h"

namespace warpfuse::cpu {
namespace {

// Tokens whose sums stay in the lanes before they join a wider total.
constexpr size_t kChunk = 1024;

// Beyond the end, every token is banned.
inline Floats load_scores(std::span<const float> scores, size_t first) {
  return load_some(&scores[first], static_cast<ptrdiff_t>(scores.size() - first), -kInfinity);
}

inline size_t find_at_least(std::span<const float> values, size_t begin, float floor) {
  while (begin + kLanes <= values.size() && !any(load(&values[begin]) >= floor)) begin += kLanes;
  while (begin < values.size() && !(values[begin] >= floor)) ++begin;
  return begin;
}

inline Peak find_peak(std::span<const float> scores) {
  Floats peaks = splat(-kInfinity);
  Ints magnitudes{};
  for (size_t first = 0; first < scores.size(); first += kLanes) {
    const auto left = static_cast<ptrdiff_t>(scores.size() - first);
    const Floats some = load_some(&scores[first], left, scores[first]);
    peaks = larger(some, peaks);
    magnitudes = larger(magnitudes, magnitude_bits(some));
  }
  const size_t token = find_at_least(scores, 0, maximum_of(peaks));
  return {static_cast<int32_t>(token % scores.size()),
          std::isfinite(std::bit_cast<float>(maximum_of(magnitudes)))};
}

inline double sum_exponentials(std::span<const float> scores, float peak) {
  double total = 0;
  for (size_t start = 0; start < scores.size(); start += kChunk) {
    Floats sums{};
    for (size_t first = start; first < std::min(start + kChunk, scores.size()); first += kLanes) {
      sums += exponential(load_scores(scores, first) - peak);
    }
    total += sum_of(sums);
  }
  return total;
}

// A mass has 41 bits, so it is summed in two parts.
inline uint64_t fill_masses(const Candidates& candidates, float* masses) {
  const size_t size = candidates.scores.size();
  uint64_t total = 0;
  for (size_t start = 0; start < size; start += kChunk) {
    Ints highs{};
    Ints lows{};
    for (size_t first = start; first < std::min(start + kChunk, size); first += kLanes) {
      const Floats scores = load_scores(candidates.scores, first);
      const Floats weight = exponential((scores - candidates.best) / candidates.temperature);
      const Floats mass = scores >= candidates.lowest ? weight * kUnitMass : Floats{};
      store_some(mass, masses + first, static_cast<ptrdiff_t>(size - first));
      const Ints high = __builtin_convertvector(mass * 0x1p-20F, Ints);
      highs += high;
      lows += __builtin_convertvector(mass - to_floats(high) * 0x1p20F, Ints);
    }
    total += (static_cast<uint64_t>(sum_of(highs)) << 20) + sum_of(lows);
  }
  return total;
}

// Noise is below -log(u), for the uniform number u that it is made from. So a token can take the
// lead only if u < exp(its tempered score - the leader's), and hardly any needs its logarithms.
inline int32_t gumbel_max(const Candidates& candidates, float lowest_tempered, uint64_t key) {
  constexpr float kMargin = 1.001F;
  constexpr float kLeastChance = 0x1p-64F;
  int32_t winner = 0;
  float highest = -kInfinity;
  for (size_t first = 0; first < candidates.scores.size(); first += kLanes) {
    const Floats scores = load_scores(candidates.scores, first);
    if (!any(scores >= candidates.lowest)) continue;
    const Floats tempered = (scores - candidates.best) / candidates.temperature;
    Floats chances = exponential(tempered - highest) * kMargin;
    chances = scores >= candidates.lowest ? chances : Floats{};
    chances = tempered >= lowest_tempered ? chances : Floats{};

    int32_t leading_bits[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      leading_bits[lane] = static_cast<int32_t>(noise_bits(key, first + lane) >> 40);
    }
    const Floats floors = to_floats(load_as<Ints>(leading_bits)) * 0x1p-24F;
    const Ints hopeful = chances >= larger(floors, splat(kLeastChance));
    if (!any(hopeful)) continue;

    for (int lane = 0; lane < kLanes; ++lane) {
      if (hopeful[lane] == 0) continue;
      const auto token = static_cast<int32_t>(first + lane);
      const float noisy = tempered[lane] + gumbel_noise(key, token);
      if (noisy > highest) {
        highest = noisy;
        winner = token;
      }
    }
  }
  return winner;
}

}  // namespace
}  // namespace warpfuse::cpu
