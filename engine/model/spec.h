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

inline constexpr int kMaxHeadSize = 512;

// Of one attention layer.
struct HeadShape {
  int heads = 0;
  int kv_heads = 0;   // divides `heads`; query head h reads KV head h / group()
  int head_size = 0;  // even, and at most kMaxHeadSize

  bool gated = false;  // a head's result is multiplied by the sigmoid of an output gate

  int group() const { return heads / kv_heads; }
  // Where the query, key and value heads are numbered in one run, in that order. An output gate
  // counts as a head, and follows its query.
  int query(int head) const { return gated ? 2 * head : head; }
  int gate(int head) const { return query(head) + 1; }
  int first_key() const { return query(heads); }
  int first_value() const { return first_key() + kv_heads; }

  bool operator==(const HeadShape&) const = default;
};

enum class NormKind : uint8_t {
  kNone,
  kRms,
  kLayer,
  kGain,  // only multiplies by the gain: how a Linear reads the residual stream as it is
};

WARPFUSE_HOST_DEVICE constexpr bool subtracts_mean(NormKind kind) {
  switch (kind) {
    case NormKind::kLayer:
      return true;
    case NormKind::kNone:
    case NormKind::kRms:
    case NormKind::kGain:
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
  TensorView bias;          // optional
  bool quantizable = true;  // false for a small matrix whose errors are costly
};

// Rotates pair i, which is a head's elements i and i + span / 2, by position ×
// inverse_frequencies[i]. Pairs without a frequency stay as they are, like elements past the span.
struct Rope {
  std::vector<float> inverse_frequencies;  // at most span / 2
  float magnitude = 1;                     // multiplies the cosine and the sine (YaRN, LongRoPE)
  int span = 0;                            // 0 is the whole head
  // Llama 4's scaling, only where every pair rotates: a query is also multiplied by
  // 1 + query_beta × ln(1 + ⌊position / query_period⌋).
  float query_beta = 0;
  int query_period = 1;

  int pairs() const { return static_cast<int>(inverse_frequencies.size()); }
  int span_in(int head_size) const { return span > 0 ? span : head_size; }
};

// LongRoPE's second table. A model is loaded with it, in place of its one RoPE, for a context
// beyond Dimensions::max_positions.
struct LongRope {
  Rope rope;
  int max_positions = 0;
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

inline constexpr int kMaxDeltaHeadSize = 128;
inline constexpr int kConvolutionTaps = 4;

// Of one layer of the gated delta rule.
struct DeltaShape {
  int key_heads = 0;    // each has a query too
  int value_heads = 0;  // a multiple of those; value head h reads key head h / group()
  int key_size = 0;     // both sizes are multiples of 8, and at most kMaxDeltaHeadSize
  int value_size = 0;

  int group() const { return value_heads / key_heads; }
  int outputs() const { return value_heads * value_size; }
  // The convolution's channels are all queries, then all keys, then all values.
  int first_key() const { return key_heads * key_size; }
  int first_value() const { return 2 * first_key(); }
  int channels() const { return first_value() + outputs(); }
};

// The gated delta rule. Each value head has a state S, [key_size, value_size] in FP32, which starts
// as zeros. A row brings the channels, a gate z for each output, and a and b for each value head.
//
//   1. A channel becomes silu(Σ convolution[j] × its input 3 - j rows ago).
//      Rows before 0 are zeros.
//   2. The heads q and k are divided by √(Σx² + kDeltaEpsilon), and q also by √key_size.
//   3. β = sigmoid(b), and g = -exp(a_log) × softplus(a + dt_bias).
//   4. In this order: S ← exp(g) S, then δ = β (v - Sᵀk), then S ← S + k δᵀ.
//   5. The head's output is norm(Sᵀq) × silu(z).
struct DeltaRule {
  DeltaShape shape;
  TensorView convolution;     // [channels, kConvolutionTaps]
  TensorView a_log, dt_bias;  // [1, value_heads]
  Norm norm;                  // RMS over a head, with a gain that all heads share
};

inline constexpr float kDeltaEpsilon = 1e-6F;

struct LinearAttention {
  DeltaRule rule;
  Projection channels, z, b, a;
};

// Gemma's per-layer embedding, which gates a third branch after the MLP:
//   e = embedding_scale × embedding[token] + norm(projection(the first layer's input))
//   x += output_norm(output(act(gate(x)) × e))
struct LayerInput {
  Matrix embedding;  // [vocab_size, width]
  float embedding_scale = 1;
  Projection projection;
  Norm norm;
  Projection gate, output;
  Norm output_norm;
};

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxChosenExperts = 16;

// How a row chooses its experts. Those with the highest logits are ranked from 0, and a tie goes to
// the lower index. Their weights are the softmax of the chosen logits. A NaN among the logits makes
// the weights NaN, while the choice is still of distinct experts.
struct RoutingRule {
  int experts = 0;           // at most kMaxExperts
  int chosen = 0;            // at most that, and kMaxChosenExperts
  bool renormalizes = true;  // if not, the softmax is that of all logits
  TensorView scales;         // optional, [1, experts]: each multiplies its expert's weight
};

// A gated MLP.
struct Expert {
  Projection gate, up, down;
};

inline constexpr float kClampedSwigluSlope = 1.702F;

// With r = Σ weight × expert(norm(x)) over the chosen, and s the layer's dense MLP if it has one,
// the branch is routed_norm(r) + sigmoid(shared_gate(router_norm(x))) × shared_norm(s).
struct Mixture {
  RoutingRule rule;
  Norm router_norm, norm;
  Projection router;       // [experts, hidden_size], and not quantizable
  Projection shared_gate;  // optional, [1, hidden_size], and not quantizable
  std::vector<Expert> experts;
  // If set, replaces the layer's activation. With g = min(gate, limit) and u = up within ±limit, a
  // hidden unit is (u + 1) × g × sigmoid(kClampedSwigluSlope × g).
  float swiglu_limit = 0;
  Norm routed_norm, shared_norm;  // RMS, for both or neither; need an mlp_post_norm and no gate
};

struct LayerSpec {
  HeadShape heads;
  Norm attention_norm;
  Projection query, key, value, output;  // `query` includes any output gates
  Norm query_norm, key_norm;             // RMS over each head before RoPE, for both or neither
  std::optional<int> rope;               // index into ModelSpec::ropes
  float attention_scale = 1;
  int window = 0;  // a token sees this many positions, its own included; 0 is all
  Norm mlp_norm;
  Projection gate, up, down;  // act(gate) × up, or act(up) where there is no gate
  Activation activation = Activation::kSilu;
  std::optional<float> key_scale, value_scale;  // for an FP8 cache, if the checkpoint has them

  Norm value_norm;  // RMS over each head; only beside a key_norm
  // An earlier layer whose cache this one reads. It then has no key or value, nor their norms.
  std::optional<int> cache_of;
  // In place of the heads. Of attention's fields, only `attention_norm` and `output` are then set.
  std::optional<LinearAttention> linear_attention;

  Norm attention_post_norm, mlp_post_norm;  // RMS of a branch, before it joins the residual
  std::optional<LayerInput> input;
  float residual_scale = 1;  // at the layer's end; only with post-norms

  TensorView sinks;  // optional, as in Attention
  // Beside the dense MLP, which is then the shared expert, or in its place if `up` is empty.
  std::optional<Mixture> mixture;
};

struct ModelSpec {
  Dimensions dimensions;
  DType stored_dtype = DType::kF32;  // of the layers' matrices, or else of the embedding
  Matrix token_embedding;            // [vocab_size, hidden_size]
  TensorView position_embedding;     // optional, [max_positions, hidden_size]
  std::vector<Rope> ropes;
  std::vector<LayerSpec> layers;
  Norm final_norm;
  Projection head;                      // views the token embedding when the two are tied
  std::shared_ptr<const void> storage;  // keeps the viewed memory alive
  float embedding_scale = 1;
  float logit_cap = 0;                  // as in Sample
  bool rounds_embedding_scale = false;  // to the activations' type, as Gemma's does in training
  bool overflows_fp16 = false;  // its activations do, whatever type its weights are stored in
  std::optional<LongRope> long_rope;
  // If set, a token's embedding first passes an RMS norm without a gain.
  std::optional<float> embedding_norm_epsilon;
};

}  // namespace warpfuse
