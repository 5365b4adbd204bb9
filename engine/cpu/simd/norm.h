// RMSNorm and LayerNorm.
#pragma once

#include "cpu/simd/vectors.h"

namespace warpfuse::cpu {
namespace {

inline float mean_of(const float* x, int size) {
  Floats sums{};
  for (int index = 0; index < size; index += kLanes) sums += load_some(x + index, size - index);
  return sum_of(sums) / static_cast<float>(size);
}

inline float inverse_deviation(const float* x, int size, float mean, float epsilon) {
  Floats squares{};
  for (int index = 0; index < size; index += kLanes) {
    const Floats centred = load_some(x + index, size - index, mean) - mean;
    squares = fused(centred, centred, squares);
  }
  return static_cast<float>(1 / std::sqrt(double{sum_of(squares)} / size + epsilon));
}

inline void normalize(const Norm& norm, const float* x, float* y, int size) {
  const float mean = subtracts_mean(norm.kind) ? mean_of(x, size) : 0;
  const float scale =
      norm.kind == NormKind::kGain ? 1 : inverse_deviation(x, size, mean, norm.epsilon);

  const auto* gain = reinterpret_cast<const float*>(norm.gain.data);
  const auto* bias = reinterpret_cast<const float*>(norm.bias.data);
  for (int index = 0; index < size; index += kLanes) {
    const int left = size - index;
    const Floats unit = (load_some(x + index, left) - mean) * scale;
    const Floats shift = bias == nullptr ? Floats{} : load_some(bias + index, left);
    store_some(fused(unit, load_some(gain + index, left), shift), y + index, left);
  }
}

}  // namespace
}  // namespace warpfuse::cpu
