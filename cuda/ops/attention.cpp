// Which kernel an AttentionCall takes, and the copies that it needs.
#include <cmath>
#include <vector>

#include "cuda/attention/attention.h"
#include "cuda/ops/kernels.h"

namespace warpfuse::cuda {
namespace {

constexpr int kAlignment = 16;

HeadArray array_of(const ops::Heads& heads) {
  return {heads.data, heads.strides[0], heads.strides[1], heads.strides[2]};
}

// Hands out the caller's arrays where the kernels can take them, and otherwise padded copies.
class AlignedArrays {
 public:
  AlignedArrays(const OpsContext& context, const ops::Heads& like)
      : context_(context),
        element_bytes_(static_cast<int>(size_of(like.dtype))),
        size_(round_up(like.size(), kAlignment / element_bytes_)) {}

  StridedAttention call(const ops::AttentionCall& call, float query_factor, HeadArray results) {
    return {
        .dtype = call.queries.dtype,
        .queries = input(call.queries, query_factor),
        .keys = input(call.keys),
        .values = input(call.values),
        .results = results,
        .log_sums = array_of(call.log_sums),
        .batch = call.queries.shape[0],
        .heads = call.queries.shape[1],
        .kv_heads = call.keys.shape[1],
        .query_tokens = call.queries.tokens(),
        .key_tokens = call.keys.tokens(),
        .head_size = size_,
        .scale = call.scale,
        .causal = call.causal,
    };
  }

  HeadArray input(const ops::Heads& given, float factor = 1) {
    if (fits(given) && factor == 1) return array_of(given);
    const ops::Heads copy = allocate_like(given);
    launch_copy(context_, given, copy, factor);
    return array_of(copy);
  }

  HeadArray output(const ops::Heads& given) {
    if (fits(given)) return array_of(given);
    return array_of(outputs_.emplace_back(allocate_like(given), given).first);
  }

  void copy_outputs() const {
    for (const auto& [copy, given] : outputs_) launch_copy(context_, copy, given);
  }

 private:
  // TMA cannot broadcast, so a stride of 0 needs a copy too.
  bool fits(const ops::Heads& heads) const {
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t bytes = heads.strides[axis] * element_bytes_;
      if (heads.shape[axis] > 1 && (bytes == 0 || bytes % kAlignment != 0)) return false;
    }
    return heads.size() == size_ && reinterpret_cast<uintptr_t>(heads.data) % kAlignment == 0;
  }

  ops::Heads allocate_like(ops::Heads heads) {
    const int64_t head_stride = int64_t{heads.tokens()} * size_;
    heads.shape[3] = size_;
    heads.strides = {heads.shape[1] * head_stride, head_stride, size_};
    heads.data =
        copies_.emplace_back(context_.allocate(heads.count() * head_stride * element_bytes_)).get();
    return heads;
  }

  const OpsContext& context_;
  int element_bytes_;
  int size_;
  std::vector<Temporary> copies_;
  std::vector<std::pair<ops::Heads, ops::Heads>> outputs_;
};

}  // namespace

// The kernels take the highest score before they scale it, so a scale's sign goes into the queries.
void run_attention(const OpsContext& context, const ops::AttentionCall& call) {
  context.expect_products_in(call.queries.dtype);
  const float sign = call.scale == 0 ? 0 : std::copysign(1.0F, call.scale);
  AlignedArrays arrays(context, call.queries);
  StridedAttention strided = arrays.call(call, sign, arrays.output(call.results));
  strided.scale = sign == 0 ? 1 : std::abs(call.scale);
  if (strided.dtype == DType::kF32) {
    launch_fp32_attention(context, strided);
  } else if (context.sm90) {
    launch_sm90_attention(context, strided);
  } else {
    launch_sm80_attention(context, strided);
  }
  arrays.copy_outputs();
}

void run_attention_backward(const OpsContext& context, const ops::AttentionCall& call,
                            const ops::Gradients& gradients, const ops::Heads& deltas) {
  context.expect_products_in(call.queries.dtype);
  AlignedArrays arrays(context, call.queries);
  const StridedAttention strided = arrays.call(call, 1, arrays.input(call.results));
  const auto launch =
      strided.dtype == DType::kF32 ? launch_fp32_attention_backward : launch_attention_backward;
  launch(context, strided,
         {arrays.input(gradients.results), arrays.output(gradients.queries),
          arrays.output(gradients.keys), arrays.output(gradients.values), array_of(deltas)});
  arrays.copy_outputs();
}

}  // namespace warpfuse::cuda
