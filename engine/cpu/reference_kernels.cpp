#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "cpu/kernels.h"

namespace warpfuse::cpu {
namespace {

void multiply(const Product& product) {
  for (int output = product.outputs.begin; output < product.outputs.end; ++output) {
    std::array<double, kMaxProductRows> sums{};
    for (int input = product.inputs.begin; input < product.inputs.end; ++input) {
      const double weight = product.matrix.at(output, input);
      for (int row = 0; row < product.rows; ++row) sums[row] += product.x[row][input] * weight;
    }
    for (int row = 0; row < product.rows; ++row) {
      product.y[row][output] += static_cast<float>(sums[row]);
    }
  }
}

// The mean of some values, weighted by the softmax of their scores.
class SoftmaxMean {
 public:
  void add(double score, std::span<const float> value) {
    if (score > peak_) {
      const double decay = std::exp(peak_ - score);
      total_ *= decay;
      for (double& sum : sums_) sum *= decay;
      peak_ = score;
    }
    const double weight = std::exp(score - peak_);
    total_ += weight;
    for (size_t index = 0; index < value.size(); ++index) sums_[index] += weight * value[index];
  }

  float operator[](int index) const { return static_cast<float>(sums_[index] / total_); }

 private:
  double peak_ = -std::numeric_limits<double>::infinity();  // weights are relative to it
  double total_ = 0;
  std::array<double, kMaxHeadSize> sums_{};
};

void attend(const Queries& queries) {
  const int size = queries.head_size;
  std::array<SoftmaxMean, kMaxQueryHeads> means;
  std::array<float, kMaxHeadSize> key{};
  std::array<float, kMaxHeadSize> value{};
  for (int position = queries.positions.begin; position < queries.positions.end; ++position) {
    const int page = queries.pages[position / kPageTokens];
    queries.pool->keys(page, queries.source).read_row(position % kPageTokens, key.data());
    queries.pool->values(page, queries.source).read_column(position % kPageTokens, value.data());
    for (int head = 0; head < queries.count; ++head) {
      double dot = 0;
      for (int index = 0; index < size; ++index) {
        dot += double{queries.heads[head][index]} * key[index];
      }
      means[head].add(dot * queries.scale, std::span(value).first(size));
    }
  }
  for (int head = 0; head < queries.count; ++head) {
    for (int index = 0; index < size; ++index) queries.heads[head][index] = means[head][index];
  }
}

double activated(Activation activation, double x) {
  using std::numbers::pi;
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  if (activation == Activation::kGeluErf) return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
}

void activate(Activation activation, std::span<float> values) {
  for (float& value : values) value = static_cast<float>(activated(activation, value));
}

}  // namespace

const Kernels& reference_kernels() {
  static constexpr Kernels kKernels{"reference", multiply, attend, activate, cutoff_by_sorting};
  return kKernels;
}

}  // namespace warpfuse::cpu
