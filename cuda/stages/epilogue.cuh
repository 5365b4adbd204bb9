// What becomes of a pair of a Linear's outputs. Decode, prefill and FP32 all end here.
#pragma once

#include "cuda/ops.h"
#include "cuda/stages/element.cuh"
#include "cuda/stages/handoff.cuh"

namespace warpfuse::cuda {

// All that a pair needs from memory, so that it can be fetched long before the sums are ready.
// Initialise every member by name or place: nvcc 13.0 leaves an omitted float2 undefined.
struct PairTarget {
  void* output;
  void* other;     // its place in the cache, if any, or in the old residual
  float2 operand;  // (cos, sin), or the old residual's values
};

// `head` counts through the query, key and value heads, and on into the padding.
template <class T>
__device__ __forceinline__ PairTarget head_target(const HeadSink& sink, const Workspace& space,
                                                  const Row& row, int head, int pair,
                                                  void* output) {
  const CacheLayout& cache = space.cache;
  const int key_head = head - space.heads;
  const bool rotates = key_head < cache.kv_heads;
  PairTarget target{output, nullptr, {1, 0}};
  if (sink.rope != nullptr && rotates) {
    target.operand =
        __ldg(sink.rope + static_cast<size_t>(row.position) * (space.head_size / 2) + pair);
  }
  if (key_head >= 0 && head < space.all_heads()) {
    const size_t start =
        rotates ? cache.head_start(row.page, key_head, KeyOrValue::kKey)
                : cache.head_start(row.page, key_head - cache.kv_heads, KeyOrValue::kValue);
    target.other =
        static_cast<T*>(sink.cache) + start + CacheLayout::index_in_head(row.position, 2 * pair);
  }
  return target;
}

template <class T, class Handoff>
__device__ __forceinline__ void rotate_and_append(const PairTarget& target, float2 x,
                                                  Handoff& handoff) {
  const auto [cos, sin] = target.operand;
  const Pair<T> rotated = make_pair<T>(fmaf(x.x, cos, -x.y * sin), fmaf(x.y, cos, x.x * sin));
  handoff.send(target.output, rotated);
  if (target.other != nullptr) Settled().send(target.other, rotated);
}

template <class T>
__device__ __forceinline__ float activate(Activation activation, float x) {
  if (activation == Activation::kGeluErf) return 0.5F * x * (1 + erff(x * 0.70710678F));
  // GELU's tanh form is a sigmoid too: (1 + tanh(u)) / 2 = sigmoid(2u).
  const float logit =
      activation == Activation::kSilu ? x : x * fmaf(x * x, 0.071354816F, 1.5957691F);
  if constexpr (std::is_same_v<T, float>) return x / (1 + expf(-logit));
  return __fdividef(x, 1 + __expf(-logit));
}

// One pair of outputs, for any number of rows.
template <class T>
class PairEpilogue {
 public:
  __device__ __forceinline__ PairEpilogue(const LinearOp& op, const Workspace& space, int pair)
      : PairEpilogue(op, space, pair, op.finish) {}

  // For a caller that knows the op's finish at compile time.
  __device__ __forceinline__ PairEpilogue(const LinearOp& op, const Workspace& space, int pair,
                                          Finish finish)
      : op_(op),
        space_(space),
        pair_(pair),
        bias_(op.bias != nullptr ? __ldg(op.bias + pair) : float2{0, 0}),
        finish_(finish),
        activation_(op.activation) {}

  // `index` is the row's line in the buffers.
  template <class Handoff>
  __device__ __forceinline__ PairTarget prepare(int index, const Row& row, Handoff& handoff) const {
    const size_t at = static_cast<size_t>(index) * op_.pairs() + pair_;
    void* output = static_cast<std::byte*>(op_.output) + at * bytes_per_pair(finish_, sizeof(T));
    if (finish_ == Finish::kAppendHeads) {
      const unsigned half = space_.head_size / 2;
      return head_target<T>(op_.sink, space_, row, pair_ / half, pair_ % half, output);
    }
    if (finish_ != Finish::kAddToResidual) return {output, nullptr, {0, 0}};
    float2* residual = reinterpret_cast<float2*>(op_.residual) + at;
    return {output, residual, handoff.peek(residual)};
  }

  template <class Handoff>
  __device__ __forceinline__ void finish(PairTarget target, float2 sums, Handoff& handoff) const {
    const float2 y = {sums.x + bias_.x, sums.y + bias_.y};
    if (writes_fp32(finish_)) {
      handoff.confirm(target.operand, static_cast<const float2*>(target.other));
      handoff.send(target.output, float2{target.operand.x + y.x, target.operand.y + y.y});
    } else if (finish_ == Finish::kAppendHeads) {
      rotate_and_append<T>(target, y, handoff);
    } else if (finish_ == Finish::kActivateGated) {
      handoff.send(target.output, static_cast<T>(activate<T>(activation_, y.x) * y.y));
    } else {
      handoff.send(target.output,
                   make_pair<T>(activate<T>(activation_, y.x), activate<T>(activation_, y.y)));
    }
  }

 private:
  const LinearOp& op_;
  const Workspace& space_;
  int pair_;
  float2 bias_;
  Finish finish_;
  Activation activation_;
};

}  // namespace warpfuse::cuda
