// What becomes of a pair of a Linear's outputs. Decode and the GEMMs all end here, though the sm_90
// GEMM has faster ways out for its commonest epilogues.
#pragma once

#include <numbers>

#include "cuda/common/element.cuh"
#include "cuda/common/fp8_cache.cuh"
#include "cuda/common/handoff.cuh"
#include "cuda/common/ops.h"
#include "cuda/common/ptx/global.cuh"
#include "cuda/common/ptx/math.cuh"

namespace warpfuse::cuda {

// All that a pair needs from memory, so that it can be fetched long before the sums are ready.
// Initialise every member by name or place: nvcc 13.0 leaves an omitted float2 undefined.
struct PairTarget {
  void* output;
  void* other;     // its place in the cache, if any, or in the op's `aux`
  float2 operand;  // (cos, sin), or its values in `aux`, or values that change nothing
};

__device__ __forceinline__ size_t widening_multiply(unsigned a, unsigned b) {
  return size_t{a} * b;
}

// Where one pair of one head goes, for any row.
template <class T>
class HeadPair {
 public:
  HeadPair() = default;

  // `head` may count on into the op's padding.
  __device__ __forceinline__ HeadPair(const CacheTarget& target, int head, int pair)
      : element_(2 * pair) {
    const CacheLayout& layout = target.layout;
    const int key_head = head - target.first_key;
    const bool rotates = key_head < layout.kv_heads;
    if (rotates) {
      rope_ = target.rope.keys + (key_head < 0 ? target.rope.queries : 0) + pair;
      rotating_ = target.rope.pairs - pair;
    }
    if (key_head < 0 || head >= target.heads) return;
    factor_ = rotates ? target.key_factor : target.value_factor;
    const size_t start = rotates
                             ? layout.head_start(0, key_head, KeyOrValue::kKey)
                             : layout.head_start(0, key_head - layout.kv_heads, KeyOrValue::kValue);
    first_page_ = static_cast<std::byte*>(target.cache) + start * layout.element_bytes(sizeof(T));
  }

  __device__ __forceinline__ bool is_cached() const { return first_page_ != nullptr; }

  // Of a token that lies at `position` in `page`. Null for a head that is not cached.
  __device__ __forceinline__ void* place(const CacheLayout& layout, unsigned page,
                                         unsigned position) const {
    const unsigned bytes = layout.element_bytes(sizeof(T));
    const size_t offset = widening_multiply(page, layout.page_pitch * bytes) +
                          CacheLayout::index_in_head(position % kPageTokens, element_) * bytes;
    return first_page_ + (is_cached() ? offset : 0);
  }

  // For this pair, or the one `later` pairs on. The scale of a cache in FP8 is folded into both.
  __device__ __forceinline__ float2 cos_sin(const CacheTarget& target, unsigned position,
                                            int later = 0) const {
    const size_t angle = widening_multiply(position, target.rope.pairs);
    const auto [cos, sin] = ptx::load_constant_if(later < rotating_, rope_ + angle + later, {1, 0});
    return {cos * factor_, sin * factor_};
  }

  __device__ __forceinline__ PairTarget for_row(const CacheTarget& target, const Row& row,
                                                void* output) const {
    const unsigned position = row.position;
    const int page = target.tables.page(row.slot, position / kPageTokens);
    return {output, place(target.layout, page, position), cos_sin(target, position)};
  }

 private:
  unsigned element_ = 0;
  int rotating_ = 0;  // pairs, from this one on
  float factor_ = 1;
  const float2* rope_ = nullptr;
  std::byte* first_page_ = nullptr;
};

template <class T>
__device__ __forceinline__ Pair<T> rotate(float2 x, float2 cos_sin) {
  const auto [cos, sin] = cos_sin;
  return make_pair<T>(fmaf(x.x, cos, -x.y * sin), fmaf(x.y, cos, x.x * sin));
}

template <class T, class Handoff>
__device__ __forceinline__ void rotate_and_append(const PairTarget& target, float2 x,
                                                  bool fp8_cache, Handoff& handoff) {
  const Pair<T> rotated = rotate<T>(x, target.operand);
  handoff.send(target.output, rotated);
  append_pair_if<T>(target.other != nullptr, fp8_cache, target.other, rotated);
}

// x × sigmoid(logit). The approximate instructions are finer than 16 bits.
template <class T>
__device__ __forceinline__ float gate_by_sigmoid(float x, float logit) {
  if constexpr (std::is_same_v<T, float>) return x / (1 + expf(-logit));
  return x * ptx::fast_inverse(1 + ptx::fast_exp2(logit * -std::numbers::log2e_v<float>));
}

template <class T>
__device__ __forceinline__ float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kSilu:
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 = sigmoid(2u), which spares a branch
      return gate_by_sigmoid<T>(
          x, activation == Activation::kSilu ? x : x * fmaf(x * x, 0.071354816F, 1.5957691F));
    case Activation::kGeluErf:
      return 0.5F * x * (1 + erff(x * 0.70710678F));
  }
  __builtin_unreachable();
}

// One pair of outputs, for any number of rows.
template <class T>
class PairEpilogue {
 public:
  __device__ __forceinline__ PairEpilogue(const LinearOp& op, int pair)
      : PairEpilogue(op, pair, op.epilogue, op.activation) {}

  // For a caller that knows these two at compile time.
  __device__ __forceinline__ PairEpilogue(const LinearOp& op, int pair, Epilogue kind,
                                          Activation activation)
      : op_(op),
        pair_(pair),
        bias_(op.bias != nullptr ? __ldg(op.bias + pair) : float2{0, 0}),
        kind_(kind),
        activation_(activation) {
    if (kind != Epilogue::kAppendToCache) return;
    const unsigned half = op.target.head_size / 2;
    head_pair_ = {op.target, static_cast<int>(pair / half), static_cast<int>(pair % half)};
  }

  // Starts the loads for row `index` of the buffers.
  template <class Handoff>
  __device__ __forceinline__ PairTarget prepare(int index, const Row& row, Handoff& handoff) const {
    const size_t place = widening_multiply(index, op_.pairs()) + pair_;
    void* output = static_cast<std::byte*>(op_.output) + place * bytes_per_pair(kind_, sizeof(T));
    if (kind_ == Epilogue::kAppendToCache) return head_pair_.for_row(op_.target, row, output);
    const float neutral = kind_ == Epilogue::kActivate ? 1 : 0;
    if (!reads_aux(kind_)) return {output, nullptr, {neutral, neutral}};
    float2 aux[1];
    handoff.peek(aux, Source{op_.aux + place, true});
    return {output, const_cast<float2*>(op_.aux + place), aux[0]};
  }

  __device__ __forceinline__ const HeadPair<T>& head_pair() const { return head_pair_; }

  __device__ __forceinline__ float2 biased(float2 sums) const {
    return {sums.x + bias_.x, sums.y + bias_.y};
  }

  template <class Handoff>
  __device__ __forceinline__ void finish(PairTarget target, float2 sums, Handoff& handoff) const {
    finish_when_ready(target, [sums] { return sums; }, handoff);
  }

  // `sums()` may block. All that follows it delays the next op, so the branches come first.
  template <class Sums, class Handoff>
  __device__ __forceinline__ void finish_when_ready(PairTarget target, Sums sums,
                                                    Handoff& handoff) const {
    const auto activated = [&](float x) { return activate<T>(activation_, x); };
    float2 operand[1] = {target.operand};
    if (reads_aux(kind_)) handoff.confirm(operand, Source{target.other, true});
    const float2& aux = operand[0];
    switch (kind_) {
      case Epilogue::kStore:
      case Epilogue::kAddResidual: {
        const float2 y = biased(sums());
        return handoff.send(target.output, float2{aux.x + y.x, aux.y + y.y});
      }
      case Epilogue::kStoreOperand: {
        const float2 y = biased(sums());
        return handoff.send(target.output, make_pair<T>(y.x, y.y));
      }
      case Epilogue::kAppendToCache:
        return rotate_and_append<T>(target, biased(sums()), op_.target.layout.fp8, handoff);
      case Epilogue::kActivateGated: {
        const auto [gate, up] = biased(sums());
        return handoff.send(target.output, static_cast<T>(activated(gate) * up));
      }
      case Epilogue::kActivate:
      case Epilogue::kActivateTimes: {
        const float2 y = biased(sums());
        return handoff.send(target.output,
                            make_pair<T>(activated(y.x) * aux.x, activated(y.y) * aux.y));
      }
    }
    __builtin_unreachable();
  }

 private:
  const LinearOp& op_;
  unsigned pair_;
  float2 bias_;
  Epilogue kind_;
  Activation activation_;
  HeadPair<T> head_pair_;
};

}  // namespace warpfuse::cuda
