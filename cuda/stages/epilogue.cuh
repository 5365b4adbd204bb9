// What becomes of a pair of a Linear's outputs. Decode, prefill and FP32 all end here.
#pragma once

#include <numbers>

#include "cuda/ops.h"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/stages/element.cuh"
#include "cuda/stages/fp8_cache.cuh"
#include "cuda/stages/handoff.cuh"

namespace warpfuse::cuda {

// All that a pair needs from memory, so that it can be fetched long before the sums are ready.
// Initialise every member by name or place: nvcc 13.0 leaves an omitted float2 undefined.
struct PairTarget {
  void* output;
  void* other;     // its place in the cache, if any, or in the old residual
  float2 operand;  // (cos, sin), or the old residual's values
};

__device__ __forceinline__ size_t widening_multiply(unsigned a, unsigned b) {
  return size_t{a} * b;
}

// Where one pair of one head goes, for any row.
template <class T>
class HeadPair {
 public:
  HeadPair() = default;

  // `head` counts through the query, key and value heads, and on into the padding.
  __device__ __forceinline__ HeadPair(const HeadSink& sink, const Workspace& space, int head,
                                      int pair)
      : element_(2 * pair) {
    const CacheLayout& cache = space.cache;
    const int key_head = head - space.heads;
    const bool rotates = key_head < cache.kv_heads;
    if (sink.rope != nullptr && rotates) rope_ = sink.rope + pair;
    if (key_head < 0 || head >= space.all_heads()) return;
    const size_t start = rotates
                             ? cache.head_start(0, key_head, KeyOrValue::kKey)
                             : cache.head_start(0, key_head - cache.kv_heads, KeyOrValue::kValue);
    first_page_ = static_cast<std::byte*>(sink.cache) + start * cache.element_bytes(sizeof(T));
  }

  __device__ __forceinline__ bool is_cached() const { return first_page_ != nullptr; }

  __device__ __forceinline__ PairTarget target(const Workspace& space, const Row& row,
                                               void* output) const {
    const unsigned position = row.position;
    const unsigned bytes = space.cache.element_bytes(sizeof(T));
    const size_t place = widening_multiply(row.page, space.cache.page_elements() * bytes) +
                         CacheLayout::index_in_head(position % kPageTokens, element_) * bytes;
    const size_t turn = widening_multiply(position, space.head_size / 2);
    return {output, first_page_ + (is_cached() ? place : 0),
            ptx::load_constant_if(rope_ != nullptr, rope_ + turn, {1, 0})};
  }

 private:
  unsigned element_ = 0;
  const float2* rope_ = nullptr;
  std::byte* first_page_ = nullptr;
};

template <class T>
__device__ __forceinline__ Pair<T> rotate(float2 x, float2 turn) {
  const auto [cos, sin] = turn;
  return make_pair<T>(fmaf(x.x, cos, -x.y * sin), fmaf(x.y, cos, x.x * sin));
}

template <class T, class Handoff>
__device__ __forceinline__ void rotate_and_append(const PairTarget& target, float2 x,
                                                  const CacheLayout& cache, Handoff& handoff) {
  const Pair<T> rotated = rotate<T>(x, target.operand);
  handoff.send(target.output, rotated);
  append_pair_if<T>(target.other != nullptr, cache.fp8, target.other, rotated);
}

template <class T>
__device__ __forceinline__ float activate(Activation activation, float x) {
  if (activation == Activation::kGeluErf) return 0.5F * x * (1 + erff(x * 0.70710678F));
  // GELU's tanh form is a sigmoid too: (1 + tanh(u)) / 2 = sigmoid(2u).
  const float logit =
      activation == Activation::kSilu ? x : x * fmaf(x * x, 0.071354816F, 1.5957691F);
  if constexpr (std::is_same_v<T, float>) return x / (1 + expf(-logit));
  return x * ptx::fast_inverse(1 + ptx::fast_exp2(logit * -std::numbers::log2e_v<float>));
}

// One pair of outputs, for any number of rows.
template <class T>
class PairEpilogue {
 public:
  __device__ __forceinline__ PairEpilogue(const LinearOp& op, const Workspace& space, int pair)
      : PairEpilogue(op, space, pair, op.finish, op.activation) {}

  // For a caller that knows these two at compile time.
  __device__ __forceinline__ PairEpilogue(const LinearOp& op, const Workspace& space, int pair,
                                          Finish finish, Activation activation)
      : op_(op),
        space_(space),
        pair_(pair),
        bias_(op.bias != nullptr ? __ldg(op.bias + pair) : float2{0, 0}),
        finish_(finish),
        activation_(activation) {
    const unsigned half = space.head_size / 2;
    if (finish == Finish::kAppendHeads)
      head_pair_ = {op.sink, space, static_cast<int>(pair / half), static_cast<int>(pair % half)};
  }

  // `index` is the row's line in the buffers.
  template <class Handoff>
  __device__ __forceinline__ PairTarget prepare(int index, const Row& row, Handoff& handoff) const {
    const unsigned pair_bytes = bytes_per_pair(finish_, sizeof(T));
    const auto place = [&](void* buffer) {
      return static_cast<std::byte*>(buffer) + pair_ * pair_bytes +
             widening_multiply(index, op_.pairs() * pair_bytes);
    };
    void* output = place(op_.output);
    if (finish_ == Finish::kAppendHeads) return head_pair_.target(space_, row, output);
    if (finish_ != Finish::kAddToResidual) return {output, nullptr, {0, 0}};
    float2* residual = reinterpret_cast<float2*>(place(op_.residual));
    return {output, residual, handoff.peek(residual)};
  }

  __device__ __forceinline__ bool is_cached() const { return head_pair_.is_cached(); }

  __device__ __forceinline__ float2 biased(float2 sums) const {
    return {sums.x + bias_.x, sums.y + bias_.y};
  }

  template <class Handoff>
  __device__ __forceinline__ void finish(PairTarget target, float2 sums, Handoff& handoff) const {
    const float2 y = biased(sums);
    if (writes_fp32(finish_)) {
      handoff.confirm(target.operand, static_cast<const float2*>(target.other));
      handoff.send(target.output, float2{target.operand.x + y.x, target.operand.y + y.y});
    } else if (finish_ == Finish::kAppendHeads) {
      rotate_and_append<T>(target, y, space_.cache, handoff);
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
  HeadPair<T> head_pair_;
};

}  // namespace warpfuse::cuda
