// Seeded random models in memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/spec.h"

namespace warpfuse::test {

// How a matrix is stored. As initialised, in floating point.
struct Coding {
  WeightFormat format;
  int order = 0;  // 0 for none; parts of one Linear with the same number have the same input order
  RowQuantizer declared_inputs;
};

struct Sizes {
  int vocab_size, hidden_size, mlp_size, heads, kv_heads, head_size, layers, max_positions;
};

// Of one layer.
struct LayerSizes {
  HeadShape heads;
  int mlp_size;
};

// Of a RoPE that leaves part of a head alone.
struct Rotary {
  int span = 0;   // as in Rope
  int pairs = 0;  // 0 is all those of the span
};

// Of the layers' experts. `Sizes::mlp_size` is then that of a dense layer or a shared expert.
//
// A row's choice hangs on its token alone, by a margin that no rounding crosses: every fifth column
// of the residual stream marks a class of tokens, no layer adds to those, and a router weighs them
// far above the rest. Each class has other experts in each layer.
struct MixtureRecipe {
  int experts = 0;
  int chosen = 0;
  int width = 0;
  bool renormalizes = true;
  int dense_layers = 0;  // the first ones
  bool shared = false;
  bool shared_gate = false;
  bool branch_norms = false;  // of the routed and the shared result, with a scale for each expert
  float swiglu_limit = 0;
  std::vector<Coding> codings;  // that gate, up and down take in turn, expert after expert
};

// As initialised, a small Llama.
struct Recipe {
  Sizes sizes{.vocab_size = 257,
              .hidden_size = 64,
              .mlp_size = 128,
              .heads = 2,
              .kv_heads = 1,
              .head_size = 32,
              .layers = 2,
              .max_positions = 2048};
  DType stored = DType::kF32;
  NormKind norm = NormKind::kRms;  // a LayerNorm has a bias
  Activation activation = Activation::kSilu;
  bool gated = true;
  int ropes = 1;  // that the layers take in turn; with none there is a position embedding
  bool qkv_biases = false;
  bool other_biases = false;  // of the layers' other projections
  bool head_norms = false;
  bool tied = false;
  bool outlier_gains = false;   // the final norm's gain is 4 at every 100th input, from the first
  bool outlier_inputs = false;  // the layers' norms make every 293rd input 128 times as large
  bool transposed = false;      // the layers' matrices lie as [inputs, outputs]
  std::vector<int> windows;     // that the layers take in turn
  // That the layers' matrices take in turn, of those that they have: query, key and value, or else
  // channels, z, b and a; then output, gate, up and down; then those of a LayerInput.
  std::vector<Coding> codings;
  // If any, the layers take these in turn, in place of `sizes`, and each has a RoPE of its own.
  std::vector<LayerSizes> layer_sizes;
  Coding head_coding;       // unless it is tied
  Coding embedding_coding;  // not with experts
  uint64_t seed = 1;

  std::vector<Rotary> rotaries;  // that the RoPEs take in turn
  int query_period = 0;          // if set, queries grow with their position
  bool output_gates = false;
  bool value_norms = false;
  bool post_norms = false;
  bool residual_scales = false;
  int shared_layers = 0;  // the last ones, which read the latest cache that has their window
  int input_size = 0;     // of per-layer inputs, whose tables are slices of one
  float embedding_scale = 1;
  float logit_cap = 0;
  // If it has heads, a layer is recurrent unless `attention_period` divides its number from 1.
  DeltaShape delta;
  int attention_period = 4;
  bool sinks = false;
  MixtureRecipe mixture;  // if it has experts
};

Recipe gpt2_like(const Sizes& sizes);
Recipe llama_like(const Sizes& sizes);
Recipe qwen2_like(const Sizes& sizes, const std::vector<int>& windows);
Recipe qwen3_like(const Sizes& sizes);
Recipe qwen35_like(const Sizes& sizes, const DeltaShape& delta, int attention_period);
// Windowed layers alternate with full ones, of which a quarter of each head rotates.
Recipe gemma4_like(const Sizes& sizes, int window, HeadShape windowed, HeadShape full);
// These keep the sizes of `mixture`, and set its switches.
Recipe mixtral_like(const Sizes& sizes, const MixtureRecipe& mixture);
Recipe qwen3_moe_like(const Sizes& sizes,
                      const MixtureRecipe& mixture);  // its first layer is dense
Recipe qwen35_moe_like(const Sizes& sizes, const DeltaShape& delta, const MixtureRecipe& mixture);
Recipe gemma4_moe_like(const Sizes& sizes, int window, const MixtureRecipe& mixture);
Recipe gpt_oss_like(const Sizes& sizes, int window, const MixtureRecipe& mixture);

// Every floating-point weight is exact in FP16 and in BF16, so all precisions load the same model.
// Activations and logits have a standard deviation of about 1. No tensor is aligned.
ModelSpec random_model(const Recipe& recipe);

// Every row of this model has these logits: its head has zero weights and them as its bias.
ModelSpec model_with_logits(std::span<const float> logits);

// Changes a tensor of one of these models.
void set_element(const TensorView& tensor, int64_t row, int64_t column, float value);

// Ids below `vocab_size`. A longer result starts with a shorter one of the same seed.
std::vector<int32_t> random_tokens(int count, int vocab_size, uint64_t seed);

}  // namespace warpfuse::test
