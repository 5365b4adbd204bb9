// One warp chooses one row's experts, as RoutingRule says.
#pragma once

#include "cuda/common/handoff.cuh"
#include "cuda/common/ops.h"
#include "cuda/common/reduce.cuh"

namespace warpfuse::cuda {

// A lane holds the logits of kCount consecutive experts, as integers of the same order.
template <int kCount>
class TopK {
 public:
  // Waits for the logits.
  template <class Handoff>
  __device__ __forceinline__ TopK(const RouteOp& op, const float* logits, Handoff& handoff)
      : op_(op) {
    const int first = lane_index() * kCount;
    float4 quads[kCount / 4];
    handoff.receive(
        quads, [&](int i) { return Source{logits + first + 4 * i, first + 4 * i < op.experts}; });
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [x, y, z, w] = quads[i / 4];
      keys_[i] = first + i < op.experts ? key_of(i % 4 == 0   ? x
                                                 : i % 4 == 1 ? y
                                                 : i % 4 == 2 ? z
                                                              : w)
                                        : kNoExpert;
    }
  }

  // Gives lane r the expert of rank r. The lanes after the last rank get expert 0.
  __device__ __forceinline__ int choose() {
    int expert = 0;
#pragma unroll 1
    for (int rank = 0; rank < op_.chosen; ++rank) {
      uint32_t best = keys_[0];
#pragma unroll
      for (const uint32_t key : keys_) best = max(best, key);
      const uint32_t top = redux_max(best);

      // A tie goes to the first lane, and to its first expert
      const int winner = __ffs(__ballot_sync(kAllLanes, best == top)) - 1;
      int place = 0;
#pragma unroll
      for (int i = kCount - 1; i >= 0; --i) place = keys_[i] == best ? i : place;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        keys_[i] = lane_index() == winner && i == place ? kNoExpert : keys_[i];
      place = __shfl_sync(kAllLanes, place, winner);
      if (lane_index() == rank) expert = winner * kCount + place, chosen_ = top;
    }
    return expert;
  }

  // After that, the weight of each lane's expert.
  __device__ __forceinline__ float weigh(int expert) const {
    const float scale = op_.scales != nullptr ? __ldg(op_.scales + expert) : 1;
    const float highest = logit_of(__shfl_sync(kAllLanes, chosen_, 0));
    const auto exponential = [&](uint32_t key) {
      return key == kNoExpert ? 0 : expf(logit_of(key) - highest);
    };
    const float own = exponential(chosen_);
    float sum = own;
    if (!op_.renormalizes) {
#pragma unroll
      for (const uint32_t key : keys_) sum += exponential(key);
    }
    return own / sum_lanes(sum) * scale;
  }

 private:
  static constexpr uint32_t kNoExpert = 0;  // below the key of minus infinity
  static constexpr uint32_t kSign = 1U << 31;

  // Adding zero makes both zeros one, and every NaN the positive one, which then ranks first.
  __device__ __forceinline__ static uint32_t key_of(float logit) {
    const uint32_t bits = __float_as_uint(__fadd_rn(logit, 0));
    return bits >= kSign ? ~bits : bits | kSign;
  }
  __device__ __forceinline__ static float logit_of(uint32_t key) {
    return __uint_as_float(key >= kSign ? key & ~kSign : ~key);
  }

  const RouteOp& op_;
  uint32_t keys_[kCount];  // of those not chosen
  uint32_t chosen_ = kNoExpert;
};

// Gives each lane its Choice of a row. `announce(expert)` gets the expert before the weight is
// known.
template <class Handoff, class Announce>
__device__ __forceinline__ Choice route_row(const RouteOp& op, size_t row, Handoff& handoff,
                                            Announce announce) {
  const float* logits = op.logits + row * op.pitch;
  const auto route = [&]<int kCount>() WARPFUSE_INLINE {
    TopK<kCount> top(op, logits, handoff);
    const int expert = top.choose();
    announce(expert);
    return Choice{expert, top.weigh(expert)};
  };
  Choice choice = op.experts <= 4 * 32   ? route.template operator()<4>()
                  : op.experts <= 8 * 32 ? route.template operator()<8>()
                                         : route.template operator()<kMaxExperts / 32>();

  float gate[1];
  handoff.receive(gate, Source{logits + op.experts, op.gates_shared});
  if (lane_index() == op.chosen) choice.weight = op.gates_shared ? 1 / (1 + expf(-gate[0])) : 1;
  return choice;
}

}  // namespace warpfuse::cuda
