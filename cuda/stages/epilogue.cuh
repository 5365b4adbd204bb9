// What becomes of a pair of a Linear's outputs. Decode, prefill and FP32 all end here.
#pragma once

#include "cuda/ops.h"
#include "cuda/stages/element.cuh"

namespace warpfuse::cuda {

// All that a pair needs from memory, so that it can be fetched long before the sums are ready.
struct PairTarget {
  // Not an aggregate: nvcc 13.0 leaves an omitted float2 member undefined.
  __device__ PairTarget(void* address = nullptr, float2 operand = {0, 0})
      : address(address), operand(operand) {}

  void* address;
  float2 operand;  // the residual's old values, or (cos, sin)
};

// `head` counts through the query, key and value heads.
template <class T>
__device__ __forceinline__ PairTarget head_target(const HeadSink& sink, const Workspace& space,
                                                  int index, const Row& row, int head, int pair) {
  const CacheLayout& cache = space.cache;
  const bool is_value = head >= space.heads + cache.kv_heads;
  PairTarget target(nullptr, {1, 0});
  if (sink.rope != nullptr && !is_value) {
    target.operand = __ldg(sink.rope + static_cast<size_t>(row.position) * (space.head_size / 2) + pair);
  }
  if (head < space.heads) {
    const size_t query = static_cast<size_t>(index) * space.heads + head;
    target.address = static_cast<T*>(space.queries) + query * cache.padded_head_size() + 2 * pair;
  } else {
    const int kv_head = head - space.heads - (is_value ? cache.kv_heads : 0);
    target.address =
        static_cast<T*>(sink.cache) +
        cache.head_start(row.page, kv_head, is_value ? KeyOrValue::kValue : KeyOrValue::kKey) +
        CacheLayout::index_in_head(row.position, 2 * pair);
  }
  return target;
}

template <class T>
__device__ __forceinline__ void store_rotated(const PairTarget& target, float2 pair) {
  const auto [cos, sin] = target.operand;
  store_pair(static_cast<T*>(target.address), fmaf(pair.x, cos, -pair.y * sin),
             fmaf(pair.y, cos, pair.x * sin));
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

// One pair of outputs, for any number of rows. `index` is a row's place in the buffers.
template <class T>
class PairEpilogue {
 public:
  // `pair` may be padding, for which exists() is false and nothing else may be called.
  __device__ __forceinline__ PairEpilogue(const LinearOp& op, const Workspace& space, int pair)
      : op_(op), space_(space), pair_(pair) {
    if (op.bias != nullptr && exists()) bias_ = __ldg(op.bias + pair);
  }

  __device__ __forceinline__ bool exists() const { return pair_ < op_.pairs; }

  __device__ __forceinline__ PairTarget prepare(int index, const Row& row) const {
    const size_t at = index;
    switch (op_.finish) {
      case Finish::kAppendHeads: {
        const int half = space_.head_size / 2;
        return head_target<T>(op_.sink, space_, index, row, pair_ / half, pair_ % half);
      }
      case Finish::kKeepHeads:
        return {space_.raw_heads + at * op_.pairs + pair_};
      case Finish::kActivate:
        return {static_cast<T*>(space_.hidden) + at * space_.mlp_pitch + 2 * pair_};
      case Finish::kActivateGated:
        return {static_cast<T*>(space_.hidden) + at * space_.mlp_pitch + pair_};
      case Finish::kAddToResidual: {
        float* residual = space_.residual + at * space_.hidden_pitch + 2 * pair_;
        return {residual, __ldcg(reinterpret_cast<const float2*>(residual))};
      }
      default:
        return {space_.logits + at * space_.logits_pitch + 2 * pair_};
    }
  }

  __device__ __forceinline__ void finish(const PairTarget& target, float2 sums) const {
    __builtin_assume(__isGlobal(target.address));
    const float2 y = {sums.x + bias_.x, sums.y + bias_.y};
    switch (op_.finish) {
      case Finish::kAppendHeads:
        return store_rotated<T>(target, y);
      case Finish::kActivate:
        return store_pair(static_cast<T*>(target.address), activate<T>(op_.activation, y.x),
                          activate<T>(op_.activation, y.y));
      case Finish::kActivateGated:
        *static_cast<T*>(target.address) = static_cast<T>(activate<T>(op_.activation, y.x) * y.y);
        return;
      default:  // FP32 outputs, whose operand is zero except in the residual
        return store_pair(static_cast<float*>(target.address), target.operand.x + y.x,
                          target.operand.y + y.y);
    }
  }

 private:
  const LinearOp& op_;
  const Workspace& space_;
  int pair_;
  float2 bias_ = {};
};

}  // namespace warpfuse::cuda
