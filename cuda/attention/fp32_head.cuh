// The two products of attention in FP32. A `vector(element)` gives the address of an element of one
// token, and each even one lies next to the one after it.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/common/layout.h"

namespace warpfuse::cuda {

// By one lane.
template <class Vector>
__device__ float dot(const float* first, Vector vector, int size) {
  float2 sums = {0, 0};
  for (int element = 0; element < size; element += 2) {
    const float2 a = *reinterpret_cast<const float2*>(first + element);
    const float2 b = *reinterpret_cast<const float2*>(vector(element));
    sums = {fmaf(a.x, b.x, sums.x), fmaf(a.y, b.y, sums.y)};
  }
  return sums.x + sums.y;
}

// A weighted sum of tokens, spread over a warp.
template <int kMostChunks>
class HeadVector {
 public:
  __device__ explicit HeadVector(int size) : size_(size) {}

  // Lane i has the weight of `vector_of(i)`. The sum so far is multiplied by `decay`.
  template <class VectorOf>
  __device__ void add(float decay, float weight, int tokens, VectorOf vector_of) {
    float part[kLaneElements] = {};
    for (int token = 0; token < tokens; ++token) {
      const auto vector = vector_of(token);
      const float tokens_weight = __shfl_sync(kAllLanes, weight, token);
      for_each(
          [&](int i, int element) { part[i] = fmaf(tokens_weight, *vector(element), part[i]); });
    }
    for_each([&](int i, int /*element*/) { sums_[i] = fmaf(sums_[i], decay, part[i]); });
  }

  __device__ void store(float* to, float factor) const {
    for_each([&](int i, int element) { to[element] = sums_[i] * factor; });
  }

 private:
  static constexpr int kLaneElements = kMostChunks * kBlockColumns / 32;

  template <class Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) const {
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      if (i * 32 + lane_index() < size_) visit(i, i * 32 + lane_index());
    }
  }

  int size_;
  float sums_[kLaneElements] = {};
};

}  // namespace warpfuse::cuda
