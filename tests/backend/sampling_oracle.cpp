#include "backend/sampling_oracle.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace warpfuse::test {
namespace {

void normalize(std::vector<Chance>& chances) {
  double total = 0;
  for (const Chance& chance : chances) total += chance.probability;
  for (Chance& chance : chances) chance.probability /= total;
}

// Exceeded by chance about once in a million tests (Wilson and Hilferty's approximation).
double chi_square_limit(int degrees) {
  constexpr double kDeviations = 4.75;
  const double variance = 2.0 / (9 * degrees);
  return degrees * std::pow(1 - variance + kDeviations * std::sqrt(variance), 3);
}

}  // namespace

std::vector<Chance> chances_of(const std::vector<float>& logits, const SamplerSettings& settings) {
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t token) { return -logits[token]; });
  std::vector<Chance> chances;
  for (const int32_t token : order) {
    chances.push_back(
        {token, std::exp((double{logits[token]} - logits[order[0]]) / settings.temperature)});
  }

  // Drops the tokens after the first that is `enough`, but for those that tie with it.
  const auto cut = [&](const auto& enough) {
    size_t last = 0;
    while (last + 1 < order.size() && !enough(last)) ++last;
    for (Chance& chance : chances) {
      if (logits[chance.token] < logits[order[last]]) chance.probability = 0;
    }
    normalize(chances);
  };
  double mass = 0;
  cut([&](size_t rank) { return std::cmp_equal(rank + 1, settings.top_k); });
  cut([&](size_t rank) {
    mass += chances[rank].probability;
    return settings.top_p < 1 && mass >= settings.top_p;
  });
  cut([&](size_t rank) {
    return chances[rank + 1].probability < settings.min_p * chances[0].probability;
  });
  return chances;
}

testing::AssertionResult follow(const std::vector<int32_t>& draws,
                                const std::vector<Chance>& chances) {
  std::vector<int> counts(chances.size());
  for (const int32_t token : draws) {
    if (token < 0 || token >= std::ssize(counts)) {
      return testing::AssertionFailure() << "drew " << token << ", which is no token";
    }
    ++counts[token];
  }

  // Tokens of neighbouring ranks share a bin until it expects enough draws.
  struct Bin {
    double expected = 0;
    double seen = 0;
  };
  const auto total = static_cast<double>(draws.size());
  const double enough = std::max(10.0, total / 40);
  std::vector<Bin> bins(1);
  double left = total;
  for (size_t rank = 0; rank < chances.size(); ++rank) {
    const auto [token, probability] = chances[rank];
    if (probability == 0 && counts[token] > 0) {
      return testing::AssertionFailure()
             << "drew token " << token << " of rank " << rank << ", which the filters drop";
    }
    if (bins.back().expected >= enough && left >= 10) bins.emplace_back();
    bins.back().expected += probability * total;
    bins.back().seen += counts[token];
    left -= probability * total;
  }

  double statistic = 0;
  for (const Bin& bin : bins) statistic += std::pow(bin.seen - bin.expected, 2) / bin.expected;
  const double limit = chi_square_limit(std::max(static_cast<int>(bins.size()) - 1, 1));
  if (statistic <= limit) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "chi-square is " << statistic << " over " << bins.size() << " bins, above " << limit
         << "; the best bin has " << bins[0].seen << " draws for " << bins[0].expected;
}

uint64_t seed_favouring(int32_t token, const std::vector<float>& logits, float temperature) {
  const auto count = static_cast<int32_t>(logits.size());
  const auto lead_of = [&](int32_t rival) { return (logits[rival] - logits[token]) / temperature; };
  double odds = 0;
  for (int32_t rival = 0; rival < count; ++rival) odds += std::exp(lead_of(rival));
  const double promising = std::log(odds);

  for (uint64_t seed = 0;; ++seed) {
    const uint64_t key = draw_key(seed, 0);
    const float noise = gumbel_noise(key, token);
    bool wins = noise > promising;
    for (int32_t rival = 0; wins && rival < count; ++rival) {
      wins = rival == token || lead_of(rival) + gumbel_noise(key, rival) < noise - 0.01F;
    }
    if (wins) return seed;
  }
}

}  // namespace warpfuse::test
