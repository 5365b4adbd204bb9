// Softmax in two passes: the first finds the peak and the total together.
#pragma once

#include "cpu/simd/vectors.h"

namespace warpfuse::cpu {
namespace {

inline void softmax(const float* x, float* y, int size) {
  const auto scores = [&](int index) { return load_some(x + index, size - index, -kInfinity); };

  // Each lane's total is relative to its own peak, and shrinks when a span raises that.
  Floats peaks = splat(std::numeric_limits<float>::lowest());
  Floats totals{};
  for (int start = 0; start < size; start += kSpan) {
    const int end = std::min(start + kSpan, size);
    const Floats old_peaks = peaks;
    for (int index = start; index < end; index += kLanes) peaks = larger(scores(index), peaks);
    Floats sums{};
    for (int index = start; index < end; index += kLanes)
      sums += exponential(scores(index) - peaks);
    totals = fused(totals, exponential(old_peaks - peaks), sums);
  }

  const float peak = maximum_of(peaks);
  const float share = 1 / sum_of(totals * exponential(peaks - peak));
  for (int index = 0; index < size; index += kLanes) {
    store_some(exponential(scores(index) - peak) * share, y + index, size - index);
  }
}

}  // namespace
}  // namespace warpfuse::cpu
