// Attention for many queries: over the engine's cache, or over a caller's arrays.
#pragma once

#include <cstdint>

#include "cuda/common/pass.h"

namespace warpfuse::cuda {

// [batch, head, token, element]. Heads start and end at multiples of 16 bytes.
struct HeadArray {
  void* data;
  int64_t batch_stride, head_stride, token_stride;  // in elements

  template <class T>
  WARPFUSE_HOST_DEVICE T* at(int sequence, int head, int token) const {
    return static_cast<T*>(data) + sequence * batch_stride + head * head_stride +
           token * token_stride;
  }
};

struct StridedAttention {
  DType dtype;
  HeadArray queries, keys, values, results;
  HeadArray log_sums;  // a float for each query
  int batch, heads, kv_heads, query_tokens, key_tokens, head_size;
  float scale;  // positive, except in the backward pass
  bool causal;  // the last query sees every key
};

struct StridedGradients {
  HeadArray results, queries, keys, values;
  HeadArray deltas;  // scratch: each result times its gradient, a float for each query
};

// Copies the pages that a pass attends to from a cache in FP8 to the context's dequantised cache.
void launch_dequantize_cache(const PassContext& context, const AttentionOp& op, const Pass& pass);

// These load the kernels, which a step must not wait for.
void prepare_dequantize_cache(const PassContext& context);
void prepare_sm90_attention(const PassContext& context, const AttentionOp& op);
void prepare_sm80_attention(const PassContext& context, const AttentionOp& op);

// They leave the padding of the output's rows as it is.
void launch_sm90_attention(const PassContext& context, const AttentionOp& op, const Pass& pass);
void launch_sm80_attention(const PassContext& context, const AttentionOp& op, const Pass& pass);
void launch_fp32_attention(const PassContext& context, const AttentionOp& op, const Pass& pass);

void launch_sm90_attention(const LaunchContext& context, const StridedAttention& call);
void launch_sm80_attention(const LaunchContext& context, const StridedAttention& call);
void launch_fp32_attention(const LaunchContext& context, const StridedAttention& call);

void launch_attention_backward(const LaunchContext& context, const StridedAttention& call,
                               const StridedGradients& gradients);
void launch_fp32_attention_backward(const LaunchContext& context, const StridedAttention& call,
                                    const StridedGradients& gradients);

}  // namespace warpfuse::cuda
