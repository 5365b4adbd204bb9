// RMSNorm and LayerNorm of one row of the residual stream.
#pragma once

#include "cuda/ops.h"
#include "cuda/stages/element.cuh"

namespace warpfuse::cuda {

inline constexpr int kNormThreads = 256;
inline constexpr int kNormWarps = kNormThreads / 32;

// Calls `visit.operator()<kQuads>()` with a register count that holds a row of this pitch.
template <class Visitor>
__device__ __forceinline__ void with_norm_width(int pitch, Visitor visit) {
  constexpr int kSweep = 4 * kNormThreads;
  if (pitch <= kSweep) return visit.template operator()<1>();
  if (pitch <= 4 * kSweep) return visit.template operator()<4>();
  visit.template operator()<kMaxHiddenSize / kSweep>();
}

// The CTA's first kNormThreads threads work together, each on kQuads groups of 4 columns. The
// constructor loads the weights, so it can run before the row exists.
template <int kQuads>
class RowNorm {
 public:
  __device__ __forceinline__ RowNorm(const NormWeights& weights, const Workspace& space)
      : weights_(weights), space_(space) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      gain_[i] = load(weights.gain, i);
      bias_[i] = weights.bias != nullptr ? load(weights.bias, i) : float4{};
    }
  }

  // `warp_sums` is shared memory for kNormWarps entries. The caller syncs before it is used again.
  template <class Barrier, class T>
  __device__ __forceinline__ void apply(const Row& row, T* normed, float2* warp_sums) const {
    const float* residual =
        space_.residual + static_cast<size_t>(row.residual) * space_.hidden_pitch;
    float4 x[kQuads];
#pragma unroll
    for (int i = 0; i < kQuads; ++i) x[i] = load(residual, i);

    float sum = 0;
    float squares = 0;
#pragma unroll
    for (const float4& v : x) {
      sum += (v.x + v.y) + (v.z + v.w);
      squares += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
    }
    sum = sum_lanes(sum);
    squares = sum_lanes(squares);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = {sum, squares};
    const float share = 1.0F / static_cast<float>(space_.hidden_size);
    Barrier::sync();

    sum = squares = 0;
#pragma unroll
    for (int warp = 0; warp < kNormWarps; ++warp) {
      sum += warp_sums[warp].x;
      squares += warp_sums[warp].y;
    }
    const float mean = weights_.centred ? sum * share : 0;
    const float scale = rsqrtf(fabsf(fmaf(-mean, mean, squares * share)) + weights_.epsilon);
    const auto normalise = [&](float value, float gain, float bias) {
      return fmaf((value - mean) * scale, gain, bias);
    };
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (column(i) >= space_.hidden_pitch) break;
      store_quad(normed + column(i), {normalise(x[i].x, gain_[i].x, bias_[i].x),
                                      normalise(x[i].y, gain_[i].y, bias_[i].y),
                                      normalise(x[i].z, gain_[i].z, bias_[i].z),
                                      normalise(x[i].w, gain_[i].w, bias_[i].w)});
    }
  }

 private:
  __device__ __forceinline__ static int column(int i) {
    return 4 * (i * kNormThreads + threadIdx.x);
  }

  __device__ __forceinline__ float4 load(const float* vector, int i) const {
    if (column(i) >= space_.hidden_pitch) return {};
    return __ldcg(reinterpret_cast<const float4*>(vector + column(i)));
  }

  const NormWeights& weights_;
  const Workspace& space_;
  float4 gain_[kQuads];
  float4 bias_[kQuads];
};

}  // namespace warpfuse::cuda
