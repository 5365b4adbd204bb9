// A plan as kernels see it: plain structs that point into device memory.
#pragma once

#include <vector_types.h>

#include <cstdint>

#include "cuda/packed_matrix.h"
#include "model/plan.h"

namespace warpfuse::cuda {

// Rows of one decode launch, and of one run of the head.
inline constexpr int kPassRows = kDecodeRows;

// A norm holds its row in registers.
inline constexpr int kMaxHiddenSize = 8192;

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

// Each op ends with the buffers that it reads and writes, which load/wiring.h connects. They hold a
// line per row, of whole blocks. `void` stands for the precision's element type.

struct EmbedOp {
  PackedMatrix tokens;
  const float* column_factors;  // undo the column scales of quantised tokens
  const float* positions;       // [position][padded hidden size]; may be null
  float* output;
};

// Puts a Linear's input in the order of its matrix's columns. It moves halves of words, and so
// needs no type.
struct GatherOp {
  const int2* sources;  // [word]: the halves of the input line that make it up
  int words;
  Input source;
  const uint32_t* input;
  uint32_t* output;
};

enum class Finish : uint8_t {
  kAppendHeads,
  kActivate,
  kActivateGated,
  kAddToResidual,
  kStore,
  kStoreRounded,  // for a single operation. Only Hopper's GEMM has it
};

WARPFUSE_HOST_DEVICE constexpr bool writes_fp32(Finish finish) {
  return finish == Finish::kAddToResidual || finish == Finish::kStore;
}

WARPFUSE_HOST_DEVICE constexpr int bytes_per_pair(Finish finish, int element_bytes) {
  if (writes_fp32(finish)) return sizeof(float2);
  return finish == Finish::kActivateGated ? element_bytes : 2 * element_bytes;
}

struct LinearOp {
  PackedMatrix matrix;  // has zero rows up to its output's whole blocks
  const float2* bias;   // [pair]; may be null
  NormWeights norm;     // without a gain there is none
  HeadSink sink;        // of Finish::kAppendHeads
  Input source;
  Finish finish;
  Activation activation;
  const void* input;  // FP32 before a norm
  float* residual;
  void* output;

  WARPFUSE_HOST_DEVICE bool has_norm() const { return norm.gain != nullptr; }
  WARPFUSE_HOST_DEVICE int pairs() const { return matrix.tiles * kTilePairs; }
};

// A norm over a head needs outputs from several tiles, so it cannot be a Linear's epilogue.
struct NormHeadsOp {
  NormWeights query_norm, key_norm;
  HeadSink sink;
  const float* input;
  void* output;
};

// A pair of one head's output over one split of the keys, before the splits are merged.
struct alignas(16) SplitPair {
  float first, second;  // not yet divided by `sum`
  float maximum;        // of the scaled scores
  float sum;            // of the weights, relative to that maximum
};

struct AttentionOp {
  const void* cache;
  float scale_log2;  // the scores' scale times log2(e)
  int window;
  const void* input;  // query, key and value heads
  SplitPair* splits;  // [row of a pass][split][pair]
  void* output;
};

enum class OpKind : uint8_t { kEmbed, kGather, kLinear, kNormHeads, kAttention };

struct alignas(16) Op {
  OpKind kind;
  int first_cta;  // takes the op's first piece of work in decode
  union {
    EmbedOp embed;
    GatherOp gather;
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

// Divides by a multiplication. Exact while the dividend times the divisor is below 2^31.
struct Divisor {
  int value;
  uint32_t inverse;

  static Divisor of(int value) { return {value, (1U << 31) / value + 1}; }

  WARPFUSE_HOST_DEVICE int divide(int dividend) const {
    return static_cast<int>(static_cast<uint64_t>(2U * dividend) * inverse >> 32);
  }
};

// Sizes and buffers that all ops share. A pitch is a line's elements, padding included.
struct Workspace {
  int hidden_size, heads, head_size;
  CacheLayout cache;
  int hidden_pitch, heads_pitch, attended_pitch;
  int pages_per_slot;
  int splits_per_row;
  int group_heads;      // query heads of one KV head
  Divisor group_items;  // decode attention's items for one KV head of one split
  Divisor split_items;  // and for all KV heads

  void* normed;             // [row][hidden_pitch]
  const void* zeros;        // a slab of them
  int32_t* page_tables;     // [slot][pages_per_slot]
  int32_t* sampled_tokens;  // [slot]

  WARPFUSE_HOST_DEVICE int all_heads() const { return heads + 2 * cache.kv_heads; }

  // What a Linear multiplies, where its norm has run as a step of its own.
  template <class T>
  WARPFUSE_HOST_DEVICE const T* operand(const LinearOp& op) const {
    return static_cast<const T*>(op.has_norm() ? normed : op.input);
  }

  WARPFUSE_HOST_DEVICE const int32_t* pages_of(int slot) const {
    return page_tables + static_cast<size_t>(slot) * pages_per_slot;
  }
};

// A kernel stops waiting this long after its start.
struct SpinLimit {
  uint64_t nanoseconds;
  int* expired;  // in mapped host memory; set when one gives up
};

}  // namespace warpfuse::cuda
