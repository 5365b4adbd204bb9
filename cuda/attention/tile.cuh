// One warp's online-softmax attention for 16 queries, over blocks of 16 tokens in shared memory.
// Prefill's queries are 16 rows of a head; decode's are the heads that share a KV head.
#pragma once

#include <cfloat>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/stages/element.cuh"
#include "cuda/stages/reduce.cuh"

namespace warpfuse::cuda {

// The maximum of no scores. Finite, so that differences of maxima are never NaN.
inline constexpr float kNoScore = -FLT_MAX;

// Copies kTokens of a slab, from `position` on. Those after `last` become zeros: a reused page may
// hold NaN there, which a probability of zero would not cancel.
template <int kTokens, int kThreads, class T>
__device__ __forceinline__ void copy_tokens(uint32_t to, const T* slab, int position, int last) {
  constexpr int kLinePieces = kBlockColumns * sizeof(T) / 16;
  const auto* from = reinterpret_cast<const uint4*>(slab + position % kPageTokens * kBlockColumns);
#pragma unroll
  for (int sweep = 0; sweep < kTokens * kLinePieces / kThreads; ++sweep) {
    const int piece = sweep * kThreads + threadIdx.x % kThreads;
    ptx::copy_16(to + piece * 16, from + piece, position + piece / kLinePieces <= last);
  }
}

// Lane 4g + t works on query g, and on query g + 8 if kHalves is 2.
template <class T, int kSlabs, int kHalves>
class AttentionTile {
 public:
  using Scores = float[2][4];  // of one block, as two accumulators

  // A lane holds this many pairs of a query, and zeros for those past the head's end.
  static constexpr int kQueryPairs = kSlabs * kBlockColumns / 8;

  __device__ __forceinline__ static int query_element(int index) {
    return index * 8 + threadIdx.x % 4 * 2;
  }

  // `query(half, index)` gives the pair at query_element(index).
  template <class Query>
  __device__ __forceinline__ explicit AttentionTile(Query query) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      maximum_[half] = kNoScore;
#pragma unroll
      for (int i = 0; i < kQueryPairs; ++i)
        query_[i / 2].quarter[i % 2 * 2 + half] = query(half, i);
    }
  }

  // Adds one slab's share of a block's scores.
  __device__ __forceinline__ void score(Scores& scores, int slab, uint32_t keys) const {
    ptx::Fragment key[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) key[step] = ptx::load_b_fragment(keys, step);
#pragma unroll
    for (int step = 0; step < 4; ++step) ptx::mma<T>(scores, query_[slab * 4 + step], key[step]);
  }

  // Turns scores into weights. `visible(half, token)` is the mask, over kBlocks × 16 tokens.
  template <int kBlocks, class Visible>
  __device__ __forceinline__ void softmax(Scores (&scores)[kBlocks], float scale_log2,
                                          Visible visible) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const auto for_each_score = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kBlocks * 4; ++i) {
          visit(scores[i / 4][i / 2 % 2][2 * half + i % 2],
                i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
        }
      };
      float maximum = maximum_[half];
      for_each_score([&](float& score, int token) {
        score = visible(half, token) ? score * scale_log2 : -INFINITY;
        maximum = fmaxf(maximum, score);
      });
      maximum = max_lanes<4>(maximum);
      const float decay = ptx::fast_exp2(maximum_[half] - maximum);
      maximum_[half] = maximum;
      sum_[half] *= decay;
      for_each_score(
          [&](float& score, int) { sum_[half] += score = ptx::fast_exp2(score - maximum); });
#pragma unroll
      for (auto& output : output_) output[2 * half] *= decay, output[2 * half + 1] *= decay;
    }
  }

  // Adds a block's values, in one slab, by their weights.
  __device__ __forceinline__ void accumulate(const Scores& weights, int slab, uint32_t values) {
    ptx::Fragment a = {};
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      a.quarter[half] = pack_pair<T>(weights[0][2 * half], weights[0][2 * half + 1]);
      a.quarter[half + 2] = pack_pair<T>(weights[1][2 * half], weights[1][2 * half + 1]);
    }
    ptx::Fragment value[4];
#pragma unroll
    for (int step = 0; step < 4; ++step)
      value[step] = ptx::load_b_fragment_transposed(values, step);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const auto& quarter = value[step].quarter;
      ptx::mma<T>(output_[slab * 8 + step * 2], a, quarter[0], quarter[1]);
      ptx::mma<T>(output_[slab * 8 + step * 2 + 1], a, quarter[2], quarter[3]);
    }
  }

  // The highest scaled score, and the sum of the weights relative to it. All lanes must call.
  __device__ __forceinline__ float2 maximum_and_sum(int half) const {
    return {maximum_[half], sum_lanes<4>(sum_[half])};
  }

  // Calls `visit(element, first, second)` for this lane's pairs of the unnormalised output.
  template <class Visitor>
  __device__ __forceinline__ void for_each_output(int half, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      visit(query_element(i), output_[i][2 * half], output_[i][2 * half + 1]);
    }
  }

 private:
  static constexpr int kSteps = kSlabs * kBlockColumns / 16;

  ptx::Fragment query_[kSteps] = {};
  float output_[2 * kSteps][4] = {};
  float maximum_[kHalves];
  float sum_[kHalves] = {};  // this lane's share
};

}  // namespace warpfuse::cuda
