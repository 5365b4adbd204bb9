// The arguments of the single operations: views of the caller's arrays, already checked.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "model/spec.h"

namespace warpfuse::ops {

// Rows to write. Unlike a TensorView's, the elements here and in Heads are aligned and adjacent.
struct Target {
  DType dtype = DType::kF32;
  std::byte* data = nullptr;
  int64_t row_stride = 0;  // in elements

  static Target over(const TensorView& rows) {
    return {rows.dtype, const_cast<std::byte*>(rows.data), rows.row_stride};
  }

  std::byte* address(int64_t row, int64_t column = 0) const {
    return data + (row * row_stride + column) * size_of(dtype);
  }
};

// y = activation(norm(x) Wᵀ + bias), of which only the product is required.
struct LinearCall {
  TensorView x;
  Target y;
  Norm norm;
  TensorView bias;
  std::optional<Activation> activation;
};

inline constexpr int kMaxHeadDim = 128;  // of the attention operation

// [batch, heads, tokens, size]. A head's index runs over the whole batch.
struct Heads {
  DType dtype = DType::kF32;
  std::byte* data = nullptr;
  std::array<int, 4> shape{};
  std::array<int64_t, 3> strides{};  // in elements

  int count() const { return shape[0] * shape[1]; }
  int tokens() const { return shape[2]; }
  int size() const { return shape[3]; }

  std::byte* address(int head, int token) const {
    const int64_t first = head / shape[1] * strides[0] + head % shape[1] * strides[1];
    return data + (first + token * strides[2]) * size_of(dtype);
  }
};

struct AttentionCall {
  Heads queries, keys, values, results;
  Heads log_sums;  // the log-sum-exp of each query's scores, in FP32 and of size 1
  float scale = 1;
  bool causal = false;  // the last query sees every key

  // Query head h reads KV head h / group().
  int group() const { return queries.shape[1] / keys.shape[1]; }

  int keys_seen_by(int query) const {
    return causal ? std::max(query + 1 + keys.tokens() - queries.tokens(), 0) : keys.tokens();
  }
  int first_query_to_see(int key) const {
    return causal ? std::max(key + queries.tokens() - keys.tokens(), 0) : 0;
  }
};

// Those of the results are given, and the others are written.
struct Gradients {
  Heads results, queries, keys, values;
};

}  // namespace warpfuse::ops
