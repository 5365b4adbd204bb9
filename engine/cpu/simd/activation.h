// GELU and SiLU.
#pragma once

#include "cpu/simd/vectors.h"

namespace warpfuse::cpu {
namespace {

// SiLU and the tanh form of GELU are both x × sigmoid(something).
inline Floats activate(Activation activation, Floats x) {
  if (activation == Activation::kGeluErf) {
    for (int lane = 0; lane < kLanes; ++lane) {
      x[lane] *= static_cast<float>(std::erfc(-x[lane] / std::numbers::sqrt2) / 2);
    }
    return x;
  }
  constexpr double kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr auto kCubic = static_cast<float>(kSlope * 0.044715);
  const Floats argument = activation == Activation::kSilu
                              ? x
                              : x * fused(kCubic * x, x, splat(static_cast<float>(kSlope)));
  // The exponential saturates, and would not cancel a huge x.
  return argument < -88 ? Floats{} : x / (1 + exponential(-argument));
}

inline void activate_row(Activation activation, const float* x, float* y, int size) {
  for (int index = 0; index < size; index += kLanes) {
    store_some(activate(activation, load_some(x + index, size - index)), y + index, size - index);
  }
}

}  // namespace
}  // namespace warpfuse::cpu
