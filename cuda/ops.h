// A plan as kernels see it: plain structs that point into device memory.
#pragma once

#include <vector_types.h>

#include <cstdint>

#include "cuda/layout.h"
#include "model/plan.h"

namespace warpfuse::cuda {

// Rows of one decode launch, and of one run of the head.
inline constexpr int kPassRows = 32;

// A norm holds its row in registers.
inline constexpr int kMaxHiddenSize = 8192;

struct PackedMatrix {
  void* data;
  int tiles;
  int blocks;  // per tile

  WARPFUSE_HOST_DEVICE int padded_inputs() const { return blocks * kBlockColumns; }
};

// Vectors are FP32, padded with zeros to whole blocks.
struct NormWeights {
  const float* gain;
  const float* bias;  // may be null
  float epsilon;
  bool centred;  // LayerNorm
};

// Where one layer's heads go.
struct HeadSink {
  void* cache;
  const float2* rope;  // [position][pair] of (cos, sin); may be null
};

struct EmbedOp {
  PackedMatrix tokens;
  const float* positions;  // [position][hidden_pitch]; may be null
};

enum class Finish : uint8_t {
  kAppendHeads,
  kKeepHeads,  // leaves them to a NormHeadsOp
  kActivate,
  kActivateGated,
  kAddToResidual,
  kWriteLogits,
};

struct LinearOp {
  PackedMatrix matrix;
  const float2* bias;  // [pair]; may be null
  NormWeights norm;    // of Input::kResidual
  HeadSink sink;       // of Finish::kAppendHeads
  int pairs;
  int window;  // of the attention whose splits Input::kAttention merges
  Input input;
  Finish finish;
  Activation activation;
};

// A norm over a head needs outputs from several tiles, so it cannot be a Linear's epilogue.
struct NormHeadsOp {
  NormWeights query_norm, key_norm;
  HeadSink sink;
};

struct AttentionOp {
  const void* cache;
  float scale_log2;  // the scores' scale times log2(e)
  int window;
};

enum class OpKind : uint8_t { kEmbed, kLinear, kNormHeads, kAttention };

struct alignas(16) Op {
  OpKind kind;
  int first_cta;  // takes the op's first piece of work in decode
  union {
    EmbedOp embed;
    LinearOp linear;
    NormHeadsOp norm_heads;
    AttentionOp attention;
  };
};

struct Row {
  int32_t token;  // or kSampledToken
  int32_t position;
  int32_t slot;
  int32_t page;         // holds `position`
  int32_t first_fresh;  // the lowest position of this sequence that this pass writes
  int32_t residual;     // the row of the residual stream; its own index, except in a lone head
};

// Sizes and buffers that all ops share. `void` is the precision's element type. Pitches are whole
// blocks, and their padding stays zero.
struct Workspace {
  int vocab_size, hidden_size, heads, head_size;
  CacheLayout cache;
  int hidden_pitch, attended_pitch, mlp_pitch, logits_pitch;
  int pages_per_slot;
  int splits_per_head;

  float* residual;     // [row][hidden_pitch]
  void* normed;        // [row][hidden_pitch]
  float2* raw_heads;   // [row][query, key and value heads][pair]
  void* queries;       // [row][head][padded head]
  float* splits;       // [row of a pass][head][split][padded head]
  float2* split_sums;  // [row of a pass][head][split] of (maximum, sum)
  void* attended;      // [row][attended_pitch]
  void* hidden;        // [row][mlp_pitch]
  float* logits;       // [row of a pass][logits_pitch]

  int32_t* page_tables;     // [slot][pages_per_slot]
  int32_t* sampled_tokens;  // [slot]

  WARPFUSE_HOST_DEVICE int all_heads() const { return heads + 2 * cache.kv_heads; }

  // A Linear's input after its prologue, [row][the matrix's padded inputs].
  template <class T>
  WARPFUSE_HOST_DEVICE T* operand(Input input) const {
    if (input == Input::kResidual) return static_cast<T*>(normed);
    return static_cast<T*>(input == Input::kAttention ? attended : hidden);
  }

  WARPFUSE_HOST_DEVICE const int32_t* pages_of(int slot) const {
    return page_tables + static_cast<size_t>(slot) * pages_per_slot;
  }
};

// The lowest position that a row at `position` attends to.
WARPFUSE_HOST_DEVICE constexpr int first_visible(int position, int window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

// Bounds every wait in a kernel.
struct SpinLimit {
  uint64_t nanoseconds;
  int* expired;  // in mapped host memory; set by the first wait to give up
};

}  // namespace warpfuse::cuda
