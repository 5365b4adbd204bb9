// Seeded inputs for the quantiser's tests.
#pragma once

#include <random>
#include <vector>

namespace warpfuse {

using Values = std::vector<float>;

inline Values normal_values(size_t count) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  Values values(count);
  for (float& value : values) value = normal(random);
  return values;
}

}  // namespace warpfuse
