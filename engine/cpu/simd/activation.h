// GELU, SiLU, sigmoid gates and the cap on logits.
#pragma once

#include "cpu/simd/vectors.h"

namespace warpfuse::cpu {
namespace {

// x × sigmoid(logit). The exponential saturates, and would not cancel a huge x.
inline Floats gated_by_sigmoid(Floats x, Floats logit) {
  return logit < -88 ? Floats{} : x / (1 + exponential(-logit));
}

inline Floats activate(Activation activation, Floats x) {
  constexpr double kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr auto kCubic = static_cast<float>(kSlope * 0.044715);
  switch (activation) {
    case Activation::kSilu:
      return gated_by_sigmoid(x, x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 = sigmoid(2u)
      return gated_by_sigmoid(x, x * fused(kCubic * x, x, splat(static_cast<float>(kSlope))));
    case Activation::kGeluErf:
      for (int lane = 0; lane < kLanes; ++lane) {
        x[lane] *= static_cast<float>(std::erfc(-x[lane] / std::numbers::sqrt2) / 2);
      }
      return x;
  }
  __builtin_unreachable();
}

// As Mixture::swiglu_limit says. A NaN stays one.
inline Floats clamped_swiglu(float limit, Floats gate, Floats up) {
  gate = smaller(splat(limit), gate);
  up = larger(splat(-limit), smaller(splat(limit), up));
  return (up + 1) * gated_by_sigmoid(gate, gate * kClampedSwigluSlope);
}

inline void activate_row(Activation activation, const float* x, float* y, int size) {
  for (int index = 0; index < size; index += kLanes) {
    store_some(activate(activation, load_some(x + index, size - index)), y + index, size - index);
  }
}

inline void gate_row(const float* gates, float* x, int size) {
  for (int index = 0; index < size; index += kLanes) {
    const int left = size - index;
    store_some(gated_by_sigmoid(load_some(x + index, left), load_some(gates + index, left)),
               x + index, left);
  }
}

// tanh(u) = (e²ᵘ - 1) / (e²ᵘ + 1)
inline void cap_row(float cap, float* x, int size) {
  for (int index = 0; index < size; index += kLanes) {
    const Floats raw = load_some(x + index, size - index);
    const Floats power = exponential(raw * (2 / cap));
    const Floats capped = (power - 1) / (power + 1) * cap;
    store_some(Floats(magnitude_bits(raw)) < kInfinity ? capped : raw, x + index, size - index);
  }
}

}  // namespace
}  // namespace warpfuse::cpu
