// RMSNorm and LayerNorm of one row of the residual stream.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/common/handoff.cuh"
#include "cuda/common/ops.h"
#include "cuda/common/reduce.cuh"

namespace warpfuse::cuda {

inline constexpr int kNormThreads = 256;
inline constexpr int kNormWarps = kNormThreads / 32;
inline constexpr int kNormSweep = 4 * kNormThreads;  // columns, with one load by each thread

// Calls `visit.operator()<kQuads>()` with a register count that holds a row of this pitch.
WARPFUSE_DISPATCH
template <class Visitor>
WARPFUSE_HOST_DEVICE void with_norm_width(int pitch, Visitor visit) {
  if (pitch <= kNormSweep) return visit.template operator()<1>();
  if (pitch <= 2 * kNormSweep) return visit.template operator()<2>();
  if (pitch <= 4 * kNormSweep) return visit.template operator()<4>();
  visit.template operator()<kMaxHiddenSize / kNormSweep>();
}

// The CTA's first kNormThreads threads work together, each on kQuads groups of 4 columns. Warp w
// has blocks w, w + 8 and so on: those that it multiplies in decode. The constructor loads the
// weights, so it can run before the row exists.
template <int kQuads>
class RowNorm {
 public:
  __device__ __forceinline__ RowNorm(const NormWeights& norm, const void* input, int pitch)
      : norm_(norm),
        input_(static_cast<const float*>(input)),
        pitch_(pitch),
        own_columns_(pitch - column(0)),
        inverse_size_(norm.inverse_size) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      gains_[i] = load(norm.gain, i);
      if constexpr (kHoldsBiases) biases_[i] = load(norm.bias, i);
    }
  }

  __device__ __forceinline__ explicit RowNorm(const LinearOp& op)
      : RowNorm(op.norm, op.input, op.matrix.padded_inputs()) {}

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
    float4 x[kQuads];
    receive(row, x, handoff);
    normalise<Barrier>(x, warp_sums, visit);
  }

  template <class Handoff>
  __device__ __forceinline__ void receive(int row, float4 (&x)[kQuads], Handoff& handoff) const {
    const float* from = input_ + static_cast<size_t>(row) * pitch_ + column(0);
    handoff.receive(x, [&](int i) { return Source{from + i * kNormSweep, exists(i)}; });
  }

  // As for_each_quad(), for a row that is in registers already.
  template <class Barrier, class Visitor>
  __device__ __forceinline__ void normalise(const float4 (&x)[kQuads], float2* warp_sums,
                                            Visitor visit) const {
    const auto [mean, scale] = reduce<Barrier>(moments_of(x), warp_sums);
    const auto scaled = [&](float value, float gain, float bias) {
      return fmaf((value - mean) * scale, gain, bias);
    };
    const auto finish = [&](auto gain_of, auto bias_of) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        if (!exists(i)) break;
        const float4 gain = gain_of(i), bias = bias_of(i);
        visit(i, float4{scaled(x[i].x, gain.x, bias.x), scaled(x[i].y, gain.y, bias.y),
                        scaled(x[i].z, gain.z, bias.z), scaled(x[i].w, gain.w, bias.w)});
      }
    };
    const auto held_gain = [&](int i) { return gains_[i]; };
    if constexpr (kHoldsBiases) return finish(held_gain, [&](int i) { return biases_[i]; });
    if (norm_.bias == nullptr) return finish(held_gain, [](int) { return float4{}; });
    finish([&](int i) { return load(norm_.gain, i); }, [&](int i) { return load(norm_.bias, i); });
  }

  // The thread's sum and sum of squares.
  __device__ __forceinline__ static float2 moments_of(const float4 (&x)[kQuads]) {
    float2 moments = {0, 0};
#pragma unroll
    for (const float4& v : x)
      moments = {moments.x + ((v.x + v.y) + (v.z + v.w)), moments.y + dot(v, v)};
    return moments;
  }

  struct Statistics {
    float mean, scale;
  };

  // Both moments are reduced at once, so that LayerNorm too needs only one barrier.
  template <class Barrier>
  __device__ __forceinline__ Statistics reduce(float2 moments, float2* warp_sums) const {
    moments = {sum_lanes(moments.x), sum_lanes(moments.y)};
    if (lane_index() == 0) warp_sums[warp_index()] = moments;

    Barrier::sync();

    float sum = 0, squares = 0;
#pragma unroll
    for (int warp = 0; warp < kNormWarps; ++warp)
      sum += warp_sums[warp].x, squares += warp_sums[warp].y;

    // Rounding can leave a variance just below zero
    const float mean = norm_.centred ? sum * inverse_size_ : 0;
    return {mean, rsqrtf(fabsf(fmaf(-mean, mean, squares * inverse_size_)) + norm_.epsilon)};
  }

  __device__ __forceinline__ float4 gain(int i) const { return gains_[i]; }

  __device__ __forceinline__ int column(int i) const { return first_column_ + i * kNormSweep; }

  __device__ __forceinline__ bool exists(int i) const { return i * kNormSweep < own_columns_; }

 private:
  static constexpr bool kHoldsBiases = kQuads <= 4;  // beyond that, registers run out

  __device__ __forceinline__ static int first_column(unsigned thread) {
    return (thread / 16 % 2 * kNormWarps + thread / 32) * kBlockColumns + thread % 16 * 4;
  }

  // A volatile load, since the compiler would sink a plain one down to its use.
  __device__ __forceinline__ float4 load(const float* vector, int i) const {
    return ptx::load_if<float4>(vector != nullptr && exists(i), vector + column(i));
  }

  const int first_column_ = first_column(thread_index());
  const NormWeights& norm_;
  const float* const input_;
  const int pitch_;
  const int own_columns_;  // from the thread's first on
  const float inverse_size_;
  float4 gains_[kQuads];
  float4 biases_[kQuads];
};

// One row of an AddNormOp, by the same threads. The new residual goes to the op's output if
// `sends`, and `visit(column, values)` gets its next norm. The caller syncs before `warp_sums` is
// used again.
template <class Barrier, class Handoff, class Visitor>
__device__ __forceinline__ void add_and_norm(const AddNormOp& op, int row, bool sends,
                                             float2 (&warp_sums)[2][kNormWarps], Handoff& handoff,
                                             Visitor visit) {
  constexpr int kQuads = kMaxHiddenSize / kNormSweep;
  const RowNorm<kQuads> post(op.post_norm, op.branch, op.pitch);

  const size_t start = static_cast<size_t>(row) * op.pitch + post.column(0);
  const auto old = [&](int i) {
    return Source{op.residual + start + i * kNormSweep, op.residual != nullptr && post.exists(i)};
  };

  // The old residual has long been there, so it arrives while the branch is awaited
  handoff.wait();
  float4 x[kQuads], branch[kQuads];
  handoff.peek(x, old);
  post.receive(row, branch, handoff);
  handoff.confirm(x, old);

  // The post-norm. Its gains go in first, and leave their registers to those of the next norm
  const float2 moments = post.moments_of(branch);
#pragma unroll
  for (int i = 0; i < kQuads; ++i) branch[i] = branch[i] * post.gain(i);
  const RowNorm<kQuads> next(op.next_norm, nullptr, op.pitch);
  const float scale = post.template reduce<Barrier>(moments, warp_sums[0]).scale;
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    x[i] = op.scale * multiply_add(scale, branch[i], x[i]);
    if (sends && post.exists(i)) handoff.send(op.output + start + i * kNormSweep, x[i]);
  }

  if (!op.has_next_norm()) return;
  next.template normalise<Barrier>(x, warp_sums[1],
                                   [&](int i, float4 values) { visit(next.column(i), values); });
}

}  // namespace warpfuse::cuda
