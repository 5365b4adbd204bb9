// RMSNorm and LayerNorm of one row of the residual stream.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/common/handoff.cuh"
#include "cuda/common/ops.h"
#include "cuda/common/reduce.cuh"

namespace warpfuse::cuda {

inline constexpr int kNormThreads = 256;
inline constexpr int kNormWarps = kNormThreads / 32;

// Calls `visit.operator()<kQuads>()` with a register count that holds a row of this pitch.
WARPFUSE_DISPATCH
template <class Visitor>
WARPFUSE_HOST_DEVICE void with_norm_width(int pitch, Visitor visit) {
  constexpr int kSweep = 4 * kNormThreads;
  if (pitch <= kSweep) return visit.template operator()<1>();
  if (pitch <= 2 * kSweep) return visit.template operator()<2>();
  if (pitch <= 4 * kSweep) return visit.template operator()<4>();
  visit.template operator()<kMaxHiddenSize / kSweep>();
}

// The CTA's first kNormThreads threads work together, each on kQuads groups of 4 columns. Warp w
// has blocks w, w + 8 and so on: those that it multiplies in decode. The constructor loads the
// weights, so it can run before the row exists.
template <int kQuads>
class RowNorm {
 public:
  __device__ __forceinline__ explicit RowNorm(const LinearOp& op)
      : op_(op), pitch_(op.matrix.padded_inputs()), share_(op.norm.share) {
    if constexpr (kLoadsEarly) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) weights_[i] = load_weights(i);
    }
  }

  // `warp_sums` is shared memory for kNormWarps entries. The caller syncs before it is used again.
  template <class Barrier, class T, class Handoff>
  __device__ __forceinline__ void apply(int row, T* normed, float2* warp_sums,
                                        Handoff& handoff) const {
    for_each_quad<Barrier>(row, warp_sums, handoff,
                           [&](int i, float4 values) { store_quad(normed + column(i), values); });
  }

  // The same, for a caller that keeps the results: `visit(i, values)` gets those from column(i) on.
  template <class Barrier, class Handoff, class Visitor>
  __device__ __forceinline__ void for_each_quad(int row, float2* warp_sums, Handoff& handoff,
                                                Visitor visit) const {
    const float* residual =
        static_cast<const float*>(op_.input) + static_cast<size_t>(row) * pitch_;
    float4 x[kQuads];
    handoff.receive(x, [&](int i) { return Source{residual + column(i), exists(i)}; });
    normalise<Barrier>(x, warp_sums, visit);
  }

  // The same, for a row that is in registers already.
  template <class Barrier, class Visitor>
  __device__ __forceinline__ void normalise(const float4 (&x)[kQuads], float2* warp_sums,
                                            Visitor visit) const {
    // Reduce both moments at once, so that LayerNorm too needs only one barrier
    float sum = 0;
    float squares = 0;
#pragma unroll
    for (const float4& v : x) {
      sum += (v.x + v.y) + (v.z + v.w);
      squares += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
    }
    sum = sum_lanes(sum);
    squares = sum_lanes(squares);
    if (lane_index() == 0) warp_sums[warp_index()] = {sum, squares};

    Barrier::sync();

    sum = squares = 0;
#pragma unroll
    for (int warp = 0; warp < kNormWarps; ++warp) {
      sum += warp_sums[warp].x;
      squares += warp_sums[warp].y;
    }

    // Normalise. Rounding can leave a variance just below zero
    const float mean = op_.norm.centred ? sum * share_ : 0;
    const float scale = rsqrtf(fabsf(fmaf(-mean, mean, squares * share_)) + op_.norm.epsilon);
    const auto scaled = [&](float value, float gain, float bias) {
      return fmaf((value - mean) * scale, gain, bias);
    };
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (!exists(i)) break;
      const auto [gain, bias] = kLoadsEarly ? weights_[i] : load_weights(i);
      visit(i, float4{scaled(x[i].x, gain.x, bias.x), scaled(x[i].y, gain.y, bias.y),
                      scaled(x[i].z, gain.z, bias.z), scaled(x[i].w, gain.w, bias.w)});
    }
  }

  __device__ __forceinline__ static int column(int i) {
    const int iteration = 2 * i + threadIdx.x / 16 % 2;
    return (iteration * kNormWarps + warp_index()) * kBlockColumns + threadIdx.x % 16 * 4;
  }

  __device__ __forceinline__ bool exists(int i) const { return column(i) < pitch_; }

 private:
  static constexpr bool kLoadsEarly = kQuads <= 4;  // beyond that, registers run out

  struct Weights {
    float4 gain, bias;
  };

  __device__ __forceinline__ Weights load_weights(int i) const {
    const auto load = [&](const float* vector) {
      if (vector == nullptr || !exists(i)) return float4{0, 0, 0, 0};
      return __ldg(reinterpret_cast<const float4*>(vector + column(i)));
    };
    return {load(op_.norm.gain), load(op_.norm.bias)};
  }

  const LinearOp& op_;
  const int pitch_;
  const float share_;  // of an element in a mean
  Weights weights_[kQuads];
};

}  // namespace warpfuse::cuda
