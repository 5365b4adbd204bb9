// A normed row of n elements is no longer than √n, so Cauchy-Schwarz bounds what follows it.
#include "model/activation_bounds.h"

#include <algorithm>
#include <cmath>

#include "model/row_norms.h"

namespace warpfuse {
namespace {

// A norm's output is `gain` times a vector of at most this length, plus its bias.
float normed_length(const Norm& norm) { return std::sqrt(static_cast<float>(norm.gain.columns)); }

// The gains and the biases, as weights of a vector of at most that length.
std::vector<float> norm_weights(const Norm& norm) {
  std::vector<float> weights = read_vector(norm.gain);
  for (int i = 0; i < std::ssize(weights); ++i) {
    weights[i] = std::abs(weights[i]) + (norm.bias ? std::abs(norm.bias.at(0, i)) : 0);
  }
  return weights;
}

}  // namespace

float output_bound(const Norm& norm) {
  return std::ranges::max(norm_weights(norm)) * normed_length(norm);
}

std::vector<float> output_bounds(const Norm& norm, const Projection& part, ThreadPool& pool) {
  std::vector<float> bounds = weighted_row_norms(part.weight, norm_weights(norm), pool);
  const float length = normed_length(norm) * (norm.bias ? 2.0F : 1.0F);
  for (int i = 0; i < std::ssize(bounds); ++i) {
    bounds[i] = bounds[i] * length + (part.bias ? std::abs(part.bias.at(0, i)) : 0);
  }
  return bounds;
}

}  // namespace warpfuse
