// One warp's online-softmax attention for 16 queries, over blocks of 16 tokens in shared memory.
#pragma once

#include <cfloat>

#include "cuda/common/element.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/ptx/math.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/reduce.cuh"

namespace warpfuse::cuda {

// The maximum of no scores. Finite, so that differences of maxima are never NaN.
inline constexpr float kNoScore = -FLT_MAX;

// Copies kTokens of a head chunk, from `position` on. Those after `last` become zeros: a reused
// page may hold NaN there, which a probability of zero would not cancel.
template <int kTokens, int kThreads, class T>
__device__ __forceinline__ void copy_tokens(uint32_t to, const T* chunk, int position, int last) {
  constexpr int kRowVectors = kBlockColumns * sizeof(T) / 16;
  const auto* from = reinterpret_cast<const uint4*>(chunk + position % kPageTokens * kBlockColumns);
#pragma unroll
  for (int i = 0; i < kTokens * kRowVectors / kThreads; ++i) {
    const int vector = i * kThreads + threadIdx.x % kThreads;
    ptx::cp_async_16(to + vector * 16, from + vector, position + vector / kRowVectors <= last);
  }
}

// Lane 4g + t works on queries g and g + 8, its two halves. The outputs are kValueChunks wide.
template <class T, int kHeadChunks, int kValueChunks>
class WarpAttention {
 public:
  static constexpr int kHalves = 2;
  using Scores = float[2][4];  // of one block, as two accumulators

  // A lane holds this many pairs of a query, and zeros for those past the head's end.
  static constexpr int kQueryPairs = kHeadChunks * kBlockColumns / 8;

  __device__ __forceinline__ static int query_element(int index) {
    return index * 8 + threadIdx.x % 4 * 2;
  }

  // `query(half, index)` gives the pair at query_element(index).
  template <class Query>
  __device__ __forceinline__ explicit WarpAttention(Query query) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      maximum_[half] = kNoScore;
#pragma unroll
      for (int i = 0; i < kQueryPairs; ++i) query_[i / 2].reg[i % 2 * 2 + half] = query(half, i);
    }
  }

  // Adds one chunk's share of a block's scores.
  __device__ __forceinline__ void score(Scores& scores, int chunk, uint32_t keys) const {
    ptx::Fragment key[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) key[step] = ptx::load_b_fragment(keys, step);
#pragma unroll
    for (int step = 0; step < 4; ++step) ptx::mma<T>(scores, query_[chunk * 4 + step], key[step]);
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

      // Scale and mask, and find the new maximum
      float maximum = maximum_[half];
      for_each_score([&](float& score, int token) {
        score = visible(half, token) ? score * scale_log2 : -INFINITY;
        maximum = fmaxf(maximum, score);
      });
      maximum = max_lanes<4>(maximum);

      // Exponentiate, and rescale what earlier keys gave
      const float decay = ptx::fast_exp2(maximum_[half] - maximum);
      maximum_[half] = maximum;
      sum_[half] *= decay;
      for_each_score(
          [&](float& score, int) { sum_[half] += score = ptx::fast_exp2(score - maximum); });
#pragma unroll
      for (auto& output : output_) output[2 * half] *= decay, output[2 * half + 1] *= decay;
    }
  }

  // Adds a block's values, in one chunk, by their weights.
  __device__ __forceinline__ void accumulate(const Scores& weights, int chunk, uint32_t values) {
    ptx::Fragment a = {};
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      a.reg[half] = pack_pair<T>(weights[0][2 * half], weights[0][2 * half + 1]);
      a.reg[half + 2] = pack_pair<T>(weights[1][2 * half], weights[1][2 * half + 1]);
    }
    ptx::Fragment value[4];
#pragma unroll
    for (int step = 0; step < 4; ++step)
      value[step] = ptx::load_b_fragment_transposed(values, step);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const auto& reg = value[step].reg;
      ptx::mma<T>(output_[chunk * 8 + step * 2], a, reg[0], reg[1]);
      ptx::mma<T>(output_[chunk * 8 + step * 2 + 1], a, reg[2], reg[3]);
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
    for (int i = 0; i < kOutputTiles; ++i) {
      visit(query_element(i), output_[i][2 * half], output_[i][2 * half + 1]);
    }
  }

 private:
  static constexpr int kSteps = kHeadChunks * kBlockColumns / 16;
  static constexpr int kOutputTiles = kValueChunks * kBlockColumns / 8;

  ptx::Fragment query_[kSteps] = {};
  float output_[kOutputTiles][4] = {};
  float maximum_[kHalves];
  float sum_[kHalves] = {};  // this lane's share
};

}  // namespace warpfuse::cuda
