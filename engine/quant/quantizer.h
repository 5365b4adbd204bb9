// Quantising one group of weights, with no data. The host and the GPU both run this code, with the
// same roundings in the same order, so both back ends hold the same codes.
#pragma once

#include "quant/format.h"

namespace warpfuse {

inline constexpr int kLargestFittedGroup = 128;

class GroupQuantizer {
 public:
  // `value(i)` is a weight, and `importance(i)` what an error in it costs.
  template <class Value, class Importance>
  WARPFUSE_HOST_DEVICE GroupQuantizer(Codes codes, int count, Value value, Importance importance)
      : codes_(codes), count_(round_up(count, kLanes)) {
    for (int i = 0; i < count; ++i) values_[i] = value(i), importance_[i] = importance(i);
    for (int i = count; i < count_; ++i) values_[i] = importance_[i] = 0;
    scale_ = fit();
    grid_ = grid_of(scale_);
  }

  WARPFUSE_HOST_DEVICE GroupScale scale() const { return scale_; }

  WARPFUSE_HOST_DEVICE uint8_t code(int i) const {
    if (codes_ == Codes::kFp8) return float_to_e4m3(values_[i] * grid_.inverse_scale);
    return static_cast<uint8_t>(nearest(values_[i], grid_));
  }

 private:
  static constexpr int kLanes = 8;  // sums are interleaved, so that the host can use vectors
  static constexpr int kRefinements = 2;

  // code = value × inverse_scale + zero
  struct Grid {
    float inverse_scale;
    float zero;
  };

  WARPFUSE_HOST_DEVICE static float clamp(float value, float lowest, float highest) {
    value = value > lowest ? value : lowest;
    return value < highest ? value : highest;
  }

  WARPFUSE_HOST_DEVICE static float round(float value) { return value + 0x1.8p23F - 0x1.8p23F; }

  // To FP16's 11 bits, since prefill multiplies levels by their scale in that type.
  WARPFUSE_HOST_DEVICE static float shorten(float scale) {
    return bits_as<float>((bits_as<uint32_t>(scale) + 0x1000U) & ~0x1fffU);
  }

  WARPFUSE_HOST_DEVICE float top_code() const { return codes_ == Codes::kInt4 ? 15 : 255; }
  WARPFUSE_HOST_DEVICE float zero_steps() const {
    return codes_ == Codes::kInt4 ? kInt4ZeroSteps : 1;
  }

  WARPFUSE_HOST_DEVICE float nearest(float value, Grid grid) const {
    return round(clamp(value * grid.inverse_scale + grid.zero, 0, top_code()));
  }

  WARPFUSE_HOST_DEVICE GroupScale store(float scale, float zero) const {
    return GroupScale::of(shorten(scale),
                          static_cast<int>(round(clamp(zero * zero_steps(), 0, 255))));
  }

  WARPFUSE_HOST_DEVICE Grid grid_of(GroupScale stored) const {
    return {stored.scale() > 0 ? 1 / stored.scale() : 0,
            static_cast<float>(stored.zero()) / zero_steps()};
  }

  WARPFUSE_HOST_DEVICE GroupScale fit() const {
    constexpr float kSmallestRange = 0x1p-100F;
    float lowest = 0;
    float highest = 0;
    float poison = 0;  // NaN if any value is not finite, which must reach the logits
    for (int i = 0; i < count_; ++i) {
      lowest = values_[i] < lowest ? values_[i] : lowest;
      highest = values_[i] > highest ? values_[i] : highest;
      poison += values_[i] * 0;
    }
    if (poison != 0) return {0x7fc00000U};
    if (highest - lowest < kSmallestRange) return {};
    if (codes_ == Codes::kFp8)
      return store((highest > -lowest ? highest : -lowest) / kLargestE4m3, 0);

    const float scale = (highest - lowest) / top_code();
    GroupScale fitted = store(scale, -lowest / scale);
    for (int step = 0; step < kRefinements && codes_ == Codes::kInt4; ++step)
      fitted = refine(fitted);
    return fitted;
  }

  // The weighted least-squares line through the values, over the codes that they have now.
  WARPFUSE_HOST_DEVICE GroupScale refine(GroupScale current) const {
    const Grid grid = grid_of(current);
    float sums[5][kLanes] = {};
    for (int first = 0; first < count_; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const float value = values_[first + lane];
        const float weight = importance_[first + lane];
        const float code = nearest(value, grid);
        sums[0][lane] += weight;
        sums[1][lane] += weight * code;
        sums[2][lane] += weight * value;
        sums[3][lane] += weight * code * code;
        sums[4][lane] += weight * code * value;
      }
    }
    for (auto& sum : sums) {
      for (int lane = 1; lane < kLanes; ++lane) sum[0] += sum[lane];
    }
    const float mean_code = sums[1][0] / sums[0][0];
    const float mean_value = sums[2][0] / sums[0][0];
    const float spread = sums[3][0] - mean_code * sums[1][0];
    const float scale = (sums[4][0] - mean_value * sums[1][0]) / spread;
    if (!(spread > 0.01F * sums[0][0] && scale > 0)) return current;
    return store(scale, mean_code - mean_value / scale);
  }

  Codes codes_;
  int count_;  // padded with zeros that cost nothing
  float values_[kLargestFittedGroup];
  float importance_[kLargestFittedGroup];
  GroupScale scale_;
  Grid grid_;
};

}  // namespace warpfuse
