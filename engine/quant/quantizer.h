// Quantising one group of weights, with no data. The host and the GPU both run this code, with the
// same roundings in the same order, so both back ends hold the same codes.
#pragma once

#include "quant/format.h"

namespace warpfuse {

inline constexpr int kLargestFittedGroup = 128;

class GroupQuantizer {
 public:
  // `importance` is what an error in each value costs. A short group is padded with zeros in both.
  WARPFUSE_HOST_DEVICE GroupQuantizer(WeightFormat format, const float* values,
                                      const float* importance)
      : traits_(traits_of(format.type)),
        count_(format.group_size),
        values_(values),
        importance_(importance),
        scale_(fit()),
        grid_(grid_of(scale_)) {}

  WARPFUSE_HOST_DEVICE GroupScale scale() const { return scale_; }

  WARPFUSE_HOST_DEVICE uint8_t code(int i) const {
    if (traits_.kind == CodeKind::kE4m3) return float_to_e4m3(values_[i] * grid_.inverse_scale);
    return static_cast<uint8_t>(nearest(values_[i], grid_));
  }

 private:
  static constexpr int kLanes = 8;  // sums are interleaved, so that the host can use vectors

  // code = value × inverse_scale + zero. Only GroupScale counts the zero point in steps.
  struct Grid {
    float inverse_scale;
    float zero;
  };

  // The first of the cheapest candidates.
  struct Choice {
    GroupScale best;
    float cost = -1;

    WARPFUSE_HOST_DEVICE void consider(GroupScale candidate, float its_cost) {
      if (cost < 0 || its_cost < cost) best = candidate, cost = its_cost;
    }
  };

  WARPFUSE_HOST_DEVICE static float larger(float a, float b) { return a > b ? a : b; }

  // To FP16's 11 bits, since the GPU's prefill rounds scales to the operands' type.
  WARPFUSE_HOST_DEVICE static float shorten(float scale) {
    return bits_as<float>((bits_as<uint32_t>(scale) + 0x1000U) & ~0x1fffU);
  }

  WARPFUSE_HOST_DEVICE float top_code() const {
    return static_cast<float>((1 << traits_.bits) - 1);
  }
  WARPFUSE_HOST_DEVICE float zero_steps() const { return static_cast<float>(traits_.zero_steps); }

  WARPFUSE_HOST_DEVICE float nearest(float value, Grid grid) const {
    return round_to_integer(clamp_number(value * grid.inverse_scale + grid.zero, 0, top_code()));
  }

  WARPFUSE_HOST_DEVICE GroupScale store(float scale, float zero) const {
    return GroupScale::of(
        shorten(scale),
        static_cast<int>(round_to_integer(clamp_number(zero * zero_steps(), 0, 255))));
  }

  WARPFUSE_HOST_DEVICE Grid grid_of(GroupScale stored) const {
    return {stored.scale() > 0 ? 1 / stored.scale() : 0,
            static_cast<float>(stored.zero()) / zero_steps()};
  }

  template <class Visitor>
  WARPFUSE_HOST_DEVICE void for_each_value(Visitor visit) const {
    for (int first = 0; first < count_; first += kLanes) {
#ifndef __CUDACC__
#pragma GCC unroll 1  // the loop vectoriser does better
#endif
      for (int lane = 0; lane < kLanes; ++lane) visit(first + lane, lane);
    }
  }

  WARPFUSE_HOST_DEVICE static float add_lanes(const float (&x)[kLanes]) {
    return ((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7]));
  }

  template <class Term>
  WARPFUSE_HOST_DEVICE float sum(Term term) const {
    float lanes[kLanes] = {};
    for_each_value([&](int i, int lane) { lanes[lane] += term(i); });
    return add_lanes(lanes);
  }

  // At least zero.
  template <class Term>
  WARPFUSE_HOST_DEVICE float largest(Term term) const {
    float lanes[kLanes] = {};
    for_each_value([&](int i, int lane) { lanes[lane] = larger(term(i), lanes[lane]); });
    for (const float lane : lanes) lanes[0] = larger(lane, lanes[0]);
    return lanes[0];
  }

  WARPFUSE_HOST_DEVICE GroupScale fit() const {
    constexpr float kSmallestRange = 0x1p-100F;
    if (sum([&](int i) { return values_[i] * 0; }) != 0) return GroupScale::not_a_number();
    const float above = largest([&](int i) { return values_[i]; });
    const float below = largest([&](int i) { return -values_[i]; });
    if (above + below < kSmallestRange) return {};
    switch (traits_.kind) {
      case CodeKind::kE4m3:
        return store(larger(above, below) / kLargestE4m3, 0);
      case CodeKind::kInteger:  // with few levels, clipping the range pays
        return traits_.bits < 8 ? fit_with_clipping(above, below)
                                : align_outliers((above + below) / top_code(), below);
      case CodeKind::kE2m1:
      case CodeKind::kNone:
        break;
    }
    __builtin_unreachable();
  }

  WARPFUSE_HOST_DEVICE float cost(GroupScale candidate) const {
    const Grid grid = grid_of(candidate);
    return sum([&](int i) {
      const float error = (nearest(values_[i], grid) - grid.zero) * candidate.scale() - values_[i];
      return importance_[i] * error * error;
    });
  }

  // Where a few values matter far more than the rest, some slightly wider grid passes through them.
  WARPFUSE_HOST_DEVICE GroupScale align_outliers(float scale, float below) const {
    constexpr int kCandidates = 32;
    const auto importance = [&](int i) { return importance_[i]; };
    const bool has_outliers =
        largest(importance) * static_cast<float>(count_) >= 8 * sum(importance);
    if (!has_outliers) return store(scale, below / scale);
    Choice choice;
    for (int step = 0; step < kCandidates; ++step) {
      const float wider = scale * (1 + static_cast<float>(step) / 256);
      const GroupScale candidate = store(wider, below / wider);
      choice.consider(candidate, cost(candidate));
    }
    return choice.best;
  }

  // Refines grids that clip either end or neither, and takes the best.
  WARPFUSE_HOST_DEVICE GroupScale fit_with_clipping(float above, float below) const {
    constexpr float kStarts[][2] = {{1, 1}, {0.9F, 1}, {1, 0.9F}, {0.9F, 0.9F}, {1.04F, 1.04F}};
    const float total = sum([&](int i) { return importance_[i]; });
    const float mean_value = sum([&](int i) { return importance_[i] * values_[i]; }) / total;
    Choice choice;
    for (const auto& [top, bottom] : kStarts) {
      const float scale = (above * top + below * bottom) / top_code();
      GroupScale candidate = store(scale, below * bottom / scale);
      for (int step = 0; step < 2; ++step) candidate = refine(candidate, total, mean_value);
      choice.consider(candidate, cost(candidate));
    }
    return choice.best;
  }

  // The weighted least-squares line through the values, over the codes that they have now.
  WARPFUSE_HOST_DEVICE GroupScale refine(GroupScale current, float total, float mean_value) const {
    const Grid grid = grid_of(current);
    float sums[3][kLanes] = {};  // of the code times 1, itself and the value
    for_each_value([&](int i, int lane) {
      const float code = nearest(values_[i], grid);
      const float weighted = importance_[i] * code;
      sums[0][lane] += weighted;
      sums[1][lane] += weighted * code;
      sums[2][lane] += weighted * (values_[i] - mean_value);
    });
    const float mean_code = add_lanes(sums[0]) / total;
    const float variance = add_lanes(sums[1]) / total - mean_code * mean_code;
    const float scale = add_lanes(sums[2]) / total / variance;
    const float zero = mean_code - mean_value / scale;  // no use unless store() can hold it
    if (!(variance > 0.01F && scale > 0 && zero >= 0 && zero <= top_code() + 1)) return current;
    return store(scale, zero);
  }

  QuantTraits traits_;
  int count_;
  const float* values_;
  const float* importance_;
  GroupScale scale_;
  Grid grid_;
};

}  // namespace warpfuse
