// The running softmax of a lane's two rows, over wgmma's accumulators.
#pragma once

#include "cuda/attention/tile.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/stages/reduce.cuh"

namespace warpfuse::cuda {

// Accumulator i is of the lane's row i / 2 % 2.
class RunningSoftmax {
 public:
  __device__ __forceinline__ explicit RunningSoftmax(float scale_log2) : scale_log2_(scale_log2) {}

  // Turns scores into weights. A row whose scores are all -inf stays as it was.
  template <int kCount>
  __device__ __forceinline__ void weigh(float (&scores)[kCount]) {
    float highest[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float maximum = fmaxf(maximum_[row], max_lanes<4>(highest[row]) * scale_log2_);
      decay_[row] = ptx::fast_exp2(maximum_[row] - maximum);
      maximum_[row] = maximum;
      sum_[row] *= decay_[row];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::fast_exp2(fmaf(scores[i], scale_log2_, -maximum_[i / 2 % 2]));
      sum_[i / 2 % 2] += scores[i];
    }
  }

  // Brings the outputs of earlier keys to the scale of the latest weights.
  template <int kCount>
  __device__ __forceinline__ void rescale(float (&outputs)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) outputs[i] *= decay_[i / 2 % 2];
  }

  // All lanes must call.
  __device__ __forceinline__ float2 maximum_and_sum(int row) const {
    return {maximum_[row], sum_lanes<4>(sum_[row])};
  }

 private:
  float scale_log2_;  // positive
  float maximum_[2] = {kNoScore, kNoScore};
  float sum_[2] = {0, 0};  // this lane's share
  float decay_[2] = {0, 0};
};

}  // namespace warpfuse::cuda
