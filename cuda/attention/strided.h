// Attention over a caller's arrays, as the kernels take it.
#pragma once

#include <cstdint>

#include "cuda/pass/pass.h"

namespace warpfuse::cuda {

// [batch, head, token, element]. Lines of a head's size start and end at multiples of 16 bytes.
struct HeadLines {
  void* data;
  int64_t batch_stride, head_stride, token_stride;  // in elements

  template <class T>
  WARPFUSE_HOST_DEVICE T* at(int sequence, int head, int token) const {
    return static_cast<T*>(data) + sequence * batch_stride + head * head_stride +
           token * token_stride;
  }
};

struct StridedAttention {
  DType precision;
  HeadLines queries, keys, values, results;
  HeadLines log_sums;  // a float for each query
  int batch, heads, kv_heads, query_tokens, key_tokens, head_size;
  float scale;  // positive, except in the backward pass
  bool causal;  // the last query sees every key
};

struct StridedGradients {
  HeadLines results, queries, keys, values;
  HeadLines deltas;  // scratch: each result times its gradient, a float for each query
};

void launch_hopper_attention(const LaunchContext& context, const StridedAttention& call);
void launch_flash_attention(const LaunchContext& context, const StridedAttention& call);
void launch_fp32_attention(const LaunchContext& context, const StridedAttention& call);

void launch_attention_backward(const LaunchContext& context, const StridedAttention& call,
                               const StridedGradients& gradients);
void launch_fp32_attention_backward(const LaunchContext& context, const StridedAttention& call,
                                    const StridedGradients& gradients);

}  // namespace warpfuse::cuda
