// A handoff from a Linear that left its split-K sums. The op that reads its results adds those up
// itself, which spares a launch.
#pragma once

#include "cuda/common/handoff.cuh"
#include "cuda/common/pass.h"

namespace warpfuse::cuda {

// For one row, which would have been stored from `start` on.
class SplitKHandoff : public KernelBoundary {
 public:
  __device__ __forceinline__ SplitKHandoff(const PartialSums& partials, int row, const float* start)
      : partials_(partials), row_(row), start_(start) {}

  template <class Value, int kCount, class SourceOf>
  __device__ __forceinline__ void receive(Value (&values)[kCount], SourceOf source) const {
    struct alignas(sizeof(Value)) Floats {
      float each[sizeof(Value) / sizeof(float)];
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Source place = source(i);
      const auto add = [&](Floats& total, bool exists, const float2* row) {
        const float* from = reinterpret_cast<const float*>(row) +
                            (static_cast<const float*>(place.address) - start_);
        const auto part = ptx::load_if<Floats>(exists && place.wanted, from);
#pragma unroll
        for (int j = 0; j < sizeof(Value) / sizeof(float); ++j) total.each[j] += part.each[j];
      };
      Floats total = {};
#pragma unroll
      for (int split = 0; split < PartialSums::kMostSplits; ++split)
        add(total, split < partials_.splits, partials_.row(split, row_));
      add(total, partials_.bias != nullptr, partials_.bias);
      memcpy(values + i, &total, sizeof total);
    }
  }

 private:
  const PartialSums& partials_;
  const int row_;
  const float* const start_;
};

}  // namespace warpfuse::cuda
