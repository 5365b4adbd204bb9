// A decoder as data: sizes, switches and views of its weights. No family is named here.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/tensor.h"
#include "quant/matrix.h"

namespace warpfuse {

struct Dimensions {
  int vocab_size = 0;  // rows of the embedding, which may exceed the tokenizer's ids
  int hidden_size = 0;
  int max_positions = 0;
};

inline constexpr int kMaxHeadSize = 128;

// Of one attention layer.
struct HeadShape {
  int heads = 0;
  int kv_heads = 0;   // divides `heads`; query head h reads KV head h / group()
  int head_size = 0;  // even, and at most kMaxHeadSize

  int group() const { return heads / kv_heads; }
  // Where the query, key and value heads are numbered in one run, in that order.
  int first_key() const { return heads; }
  int first_value() const { return heads + kv_heads; }
};

enum class NormKind : uint8_t { kNone, kRms, kLayer };

WARPFUSE_HOST_DEVICE constexpr bool subtracts_mean(NormKind kind) {
  switch (kind) {
    case NormKind::kLayer:
      return true;
    case NormKind::kNone:
    case NormKind::kRms:
      return false;
  }
  __builtin_unreachable();
}

struct Norm {
  NormKind kind = NormKind::kNone;
  float epsilon = 0;
  TensorView gain;
  TensorView bias;  // optional

  explicit operator bool() const { return kind != NormKind::kNone; }
};

// y = x Wᵀ + b
struct Projection {
  Matrix weight;
  TensorView bias;  // optional
};

// Rotates elements i and i + head_size / 2 of a head by position × inverse_frequencies[i].
struct Rope {
  std::vector<float> inverse_frequencies;  // [head_size / 2]
  float magnitude = 1;                     // multiplies the cosine and the sine (YaRN)
};

enum class Activation : uint8_t { kGeluTanh, kGeluErf, kSilu };

// Calls `visit.operator()<kActivation>()`.
WARPFUSE_DISPATCH
template <class Visitor>
WARPFUSE_HOST_DEVICE decltype(auto) with_activation(Activation activation, Visitor visit) {
  switch (activation) {
    case Activation::kSilu:
      return visit.template operator()<Activation::kSilu>();
    case Activation::kGeluTanh:
      return visit.template operator()<Activation::kGeluTanh>();
    case Activation::kGeluErf:
      return visit.template operator()<Activation::kGeluErf>();
  }
  __builtin_unreachable();
}

struct LayerSpec {
  HeadShape heads;
  Norm attention_norm;
  Projection query, key, value, output;
  Norm query_norm, key_norm;  // RMS over each head before RoPE, for both or neither
  std::optional<int> rope;    // index into ModelSpec::ropes
  float attention_scale = 1;
  int window = 0;  // a token sees this many positions, its own included; 0 is all
  Norm mlp_norm;
  Projection gate, up, down;  // act(gate) × up, or act(up) where there is no gate
  Activation activation = Activation::kSilu;
  std::optional<float> key_scale, value_scale;  // for an FP8 cache, if the checkpoint has them
};

struct ModelSpec {
  Dimensions dimensions;
  DType stored_dtype = DType::kF32;  // of the layers' matrices, or else of the embedding
  TensorView token_embedding;        // [vocab_size, hidden_size]
  TensorView position_embedding;     // optional, [max_positions, hidden_size]
  std::vector<Rope> ropes;
  std::vector<LayerSpec> layers;
  Norm final_norm;
  Projection head;                      // views the token embedding when the two are tied
  std::shared_ptr<const void> storage;  // keeps the viewed memory alive
};

}  // namespace warpfuse
