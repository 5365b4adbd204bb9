// What becomes of a pair of an expert's outputs, in every kernel.
#pragma once

#include "cuda/common/epilogue.cuh"

namespace warpfuse::cuda {

__device__ __forceinline__ float2 bias_of(const ExpertsOp& op, int expert, int pair) {
  return ptx::load_constant_if(op.bias != nullptr, op.bias + (expert * op.pairs() + pair), {0, 0});
}

// From the sums of a gate and its up. Unlike fminf, the clamps keep a NaN.
template <class T>
__device__ __forceinline__ T hidden_unit(const ExpertsOp& op, float2 sums, float2 bias) {
  float gate = sums.x + bias.x, up = sums.y + bias.y;
  const float limit = op.swiglu_limit;
  if (limit == 0) return static_cast<T>(activate<T>(op.activation, gate) * up);
  gate = gate > limit ? limit : gate;
  up = fabsf(up) > limit ? copysignf(limit, up) : up;
  return static_cast<T>((up + 1) * gate_by_sigmoid<T>(gate, kClampedSwigluSlope * gate));
}

// The end of a product with a launch of its own, for one pair of one expert and any of its choices.
template <class T>
class ChoiceEpilogue {
 public:
  __device__ __forceinline__ ChoiceEpilogue(const ExpertsOp& op, float2* results, int expert,
                                            int pair)
      : op_(op), results_(results), pair_(pair), bias_(bias_of(op, expert, pair)) {}

  __device__ __forceinline__ void finish(int choice, float2 sums) const {
    const size_t place = widening_multiply(choice, op_.pairs()) + pair_;
    if (op_.gated) {
      static_cast<T*>(op_.output)[place] = hidden_unit<T>(op_, sums, bias_);
    } else {
      results_[place] = sums;
    }
  }

 private:
  const ExpertsOp& op_;
  float2* const results_;
  const int pair_;
  const float2 bias_;
};

// One pair of one row's output: the ranks' weighted biases, then their weighted results, then the
// shared expert and the residual. A whole warp takes the row, and each lane has its Choice.
class SumOfExperts {
 public:
  // Starts on all that does not depend on the results. `place` is the pair's among those of all
  // rows.
  template <class Handoff>
  __device__ __forceinline__ SumOfExperts(const ExpertsOp& op, Choice own, int pair, size_t place,
                                          Handoff& handoff)
      : op_(op), weight_(own.weight), place_(place) {
    handoff.peek(others_, [&](int i) { return other(i); });
    if (op.bias == nullptr) return;
#pragma unroll 4
    for (int rank = 0; rank < op.chosen.value; ++rank)
      add(rank, bias_of(op, __shfl_sync(kAllLanes, own.expert, rank), pair));
  }

  __device__ __forceinline__ void add(int rank, float2 result) {
    const float weight = __shfl_sync(kAllLanes, weight_, rank);
    total_ = {fmaf(weight, result.x, total_.x), fmaf(weight, result.y, total_.y)};
  }

  template <class Handoff>
  __device__ __forceinline__ void finish(Handoff& handoff) {
    handoff.confirm(others_, [&](int i) { return other(i); });
    const auto [shared, residual] = others_;
    add(op_.chosen.value, shared);
    handoff.send(static_cast<float2*>(op_.output) + place_,
                 float2{residual.x + total_.x, residual.y + total_.y});
  }

 private:
  __device__ __forceinline__ Source other(int index) const {
    const float2* values = index == 0 ? op_.shared : op_.residual;
    return {values + place_, values != nullptr};
  }

  const ExpertsOp& op_;
  const float weight_;
  const size_t place_;
  float2 others_[2];
  float2 total_ = {0, 0};
};

}  // namespace warpfuse::cuda
