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
  int mlp_size = 0;
  int heads = 0;
  int kv_heads = 0;   // divides `heads`; query head h reads KV head h / (heads / kv_heads)
  int head_size = 0;  // even, and at most kMaxHeadSize
  int layers = 0;
  int max_positions = 0;
};

inline constexpr int kMaxHeadSize = 128;

enum class NormKind : uint8_t { kNone, kRms, kLayer };

struct Norm {
  NormKind kind = NormKind::kNone;
  float epsilon = 0;
  TensorView gain;
  TensorView bias;  // optional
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

struct LayerSpec {
  Norm attention_norm;
  Projection query, key, value, output;
  Norm query_norm, key_norm;  // RMS over each head before RoPE, for both or neither
  std::optional<int> rope;    // index into ModelSpec::ropes
  float attention_scale = 1;
  int window = 0;  // a token sees this many positions, its own included; 0 is all
  Norm mlp_norm;
  Projection gate, up, down;  // act(gate) × up, or act(up) where there is no gate
  Activation activation = Activation::kSilu;
};

struct ModelSpec {
  Dimensions dimensions;
  DType stored_dtype = DType::kF32;  // of the layers' matrices, unless they are quantised
  TensorView token_embedding;        // [vocab_size, hidden_size]
  TensorView position_embedding;     // optional, [max_positions, hidden_size]
  std::vector<Rope> ropes;
  std::vector<LayerSpec> layers;
  Norm final_norm;
  Projection head;                      // views the token embedding when the two are tied
  std::shared_ptr<const void> storage;  // keeps the viewed memory alive
};

}  // namespace warpfuse
