// Attention's backward pass runs one kernel twice: a CTA owns some queries and streams the keys
// past them, and then the other way round. That takes seven products in place of five, but each
// gradient has one owner, so no sum depends on the order in which CTAs run.
//
// With P the weights and D = P ∘ (dO Vᵀ - delta): dQ = scale D K, dK = scale Dᵀ Q, and dV = Pᵀ dO.
#pragma once

#include "cuda/attention/strided_heads.cuh"

namespace warpfuse::cuda {

enum class Side { kQueries, kKeys };

// The other side's tokens that meet some of a CTA's own.
struct Streamed {
  int first_head, heads;
  int first, end;
};

template <Side kOwn>
struct BackwardSide : StridedHeads {
  static constexpr bool kQueries = kOwn == Side::kQueries;

  StridedGradients gradients;

  // A side's first array gives the scores, and its second the gradients of the weights.
  __device__ __forceinline__ const HeadArray& own(int index) const {
    return array_of(kQueries, index);
  }
  __device__ __forceinline__ const HeadArray& streamed_array(int index) const {
    return array_of(!kQueries, index);
  }
  __device__ __forceinline__ const HeadArray& first_gradient() const {
    return kQueries ? gradients.queries : gradients.keys;
  }

  WARPFUSE_HOST_DEVICE int own_tokens() const { return kQueries ? query_tokens : key_tokens; }
  WARPFUSE_HOST_DEVICE HeadTiles tiles(int rows) const {
    return {batch, kQueries ? heads : kv_heads, own_tokens(), rows, causal};
  }

  __device__ __forceinline__ Streamed streamed_past(int head, int first, int last) const {
    if (kQueries) return {head / group(), 1, 0, max(min(last_key_of(last) + 1, key_tokens), 0)};
    return {head * group(), group(), first_query_of(first), query_tokens};
  }

  __device__ __forceinline__ bool attends(int own_token, int streamed_token) const {
    const int key = kQueries ? streamed_token : own_token;
    return key <= min(last_key_of(kQueries ? own_token : streamed_token), key_tokens - 1);
  }

 private:
  __device__ __forceinline__ const HeadArray& array_of(bool of_queries, int index) const {
    if (of_queries) return index == 0 ? queries : gradients.results;
    return index == 0 ? keys : values;
  }
};

// Calls `launch(side)` for each side that has tokens, the queries first, which write the deltas.
template <class Launch>
void for_each_side(const StridedAttention& call, const StridedGradients& gradients, Launch launch) {
  if (call.query_tokens > 0) launch(BackwardSide<Side::kQueries>{{call}, gradients});
  launch(BackwardSide<Side::kKeys>{{call}, gradients});
}

}  // namespace warpfuse::cuda
