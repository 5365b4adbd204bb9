// What becomes of a pair of an expert's outputs, in every kernel.
#pragma once

#include "cuda/common/epilogue.cuh"

namespace warpfuse::cuda {

__device__ __forceinline__ float2 bias_of(const ExpertsOp& op, int expert, int pair) {
  return ptx::load_constant_if(op.bias != nullptr, op.bias + (expert * op.pairs() + pair), {0, 0});
}

// Calls `visit(unit)`, where `unit(sums)` makes a hidden unit from the sums of its gate and its up,
// with no branch. Unlike fminf, the clamps keep a NaN.
template <class T, class Visitor>
__device__ __forceinline__ void with_hidden_unit(const ExpertsOp& op, float2 bias, Visitor visit) {
  const auto visit_biased = [&](auto unit) WARPFUSE_INLINE {
    visit([&](float2 sums) { return static_cast<T>(unit(sums.x + bias.x, sums.y + bias.y)); });
  };
  if (const float limit = op.swiglu_limit; limit > 0) {
    return visit_biased([&](float gate, float up) {
      gate = gate > limit ? limit : gate;
      up = fabsf(up) > limit ? copysignf(limit, up) : up;
      return (up + 1) * gate_by_sigmoid<T>(gate, kClampedSwigluSlope * gate);
    });
  }
  with_activation(op.activation, [&]<Activation kKind>() WARPFUSE_INLINE {
    visit_biased([](float gate, float up) { return activate<T>(kKind, gate) * up; });
  });
}

// One pair of outputs of one choice.
struct ChoiceSums {
  bool exists;
  int choice;
  float2 sums;
};

// The end of a product with a launch of its own, for one pair of one expert. `sums_of(i)` gives
// each of kCount ChoiceSums.
template <class T, int kCount, class SumsOf>
__device__ __forceinline__ void finish_choices(const ExpertsOp& op, float2* results, int expert,
                                               int pair, SumsOf sums_of) {
  const auto store_all = [&](auto* to, auto result_of) WARPFUSE_INLINE {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [exists, choice, sums] = sums_of(i);
      ptx::store_if(exists, to + pair + widening_multiply(choice, op.pairs()), result_of(sums));
    }
  };
  if (!op.gated) return store_all(results, [](float2 sums) { return sums; });
  with_hidden_unit<T>(op, bias_of(op, expert, pair), [&](auto unit) WARPFUSE_INLINE {
    store_all(static_cast<T*>(op.output), unit);
  });
}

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
