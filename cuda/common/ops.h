// A plan as kernels see it: plain structs that point into device memory. A stage becomes one op, or
// a few.
#pragma once

#include <vector_types.h>

#include <cstdint>

#include "cuda/common/delta_state.h"
#include "cuda/common/packed_matrix.h"
#include "model/plan.h"

namespace warpfuse::cuda {

// A norm holds its row in registers.
inline constexpr int kMaxHiddenSize = 8192;

static_assert(kMaxHeadSize <= kMaxHeadChunks * kBlockColumns);

// Vectors are FP32, padded with zeros to whole blocks. With an `inverse_size` of 0 and an `epsilon`
// of 1, only the gain is left.
struct NormWeights {
  const float* gain;
  const float* bias;  // may be null
  float epsilon;
  int size;  // without the padding
  float inverse_size;
  bool centred;  // LayerNorm
};

// Each slot's page table for one cache group.
struct PageTables {
  const int32_t* entries;  // [slot][pitch]
  int pitch;

#ifdef __CUDACC__
  __device__ __forceinline__ int page(int slot, int index) const {
    return __ldg(entries + slot * pitch + index);
  }
#endif
};

struct RopeTables {
  const float2* keys;  // [position][pair] of (cos, sin)
  int pairs;           // that rotate; may be 0
  int queries;         // where their table starts, from the keys'
};

// A CacheWrite. Heads count from the op's first, so `first_key` may be negative.
struct CacheTarget {
  void* cache;
  PageTables tables;
  RopeTables rope;
  CacheLayout layout;
  int head_size;
  int first_key;
  int heads;                       // that the op makes
  float key_factor, value_factor;  // the inverses of CacheScales
};

// Each op ends with the buffers that it reads and writes, which runtime/scratch.h binds. Their rows
// are padded with zeros to whole blocks, and a pitch counts a padded row's elements. `void` stands
// for BackendConfig::dtype.

// A buffer's columns from `first` on.
struct InputColumns {
  const void* data;
  int pitch;
  int first;

  template <class T>
  WARPFUSE_HOST_DEVICE const T* row(unsigned index) const {
    return static_cast<const T*>(data) + size_t{index} * static_cast<unsigned>(pitch) + first;
  }
};

struct EmbedOp {
  PackedMatrix tokens;
  const float* column_factors;  // undo the column scales of quantised tokens
  const float* positions;       // [position][pitch]; may be null
  float scale;
  int last_token;              // larger ids are clamped to it
  const int32_t* slot_tokens;  // as in model/slot_tokens.h
  float* output;

  WARPFUSE_HOST_DEVICE int pitch() const { return tokens.padded_inputs(); }
};

// Puts a Linear's input in the order of its matrix's columns. It moves halves of words, and so
// needs no type.
struct GatherOp {
  const int2* sources;  // [word]: the halves of the input row that make it up
  int words;
  const uint32_t* input;
  uint32_t* output;
};

// What an epilogue stores for two neighbouring outputs.
WARPFUSE_HOST_DEVICE constexpr int bytes_per_pair(Epilogue epilogue, int element_bytes) {
  switch (epilogue) {
    case Epilogue::kStore:
    case Epilogue::kAddResidual:
      return sizeof(float2);
    case Epilogue::kActivateGated:
      return element_bytes;
    case Epilogue::kStoreOperand:
    case Epilogue::kActivate:
    case Epilogue::kActivateTimes:
    case Epilogue::kAppendToCache:
      return 2 * element_bytes;
  }
  __builtin_unreachable();
}

struct LinearOp {
  PackedMatrix matrix;  // has zero rows up to its output's whole blocks
  const float2* bias;   // [pair]; may be null
  NormWeights norm;     // without a gain there is none
  CacheTarget target;   // of Epilogue::kAppendToCache
  Epilogue epilogue;
  Activation activation;
  bool is_normed;     // the AddNormOp before it runs its norm
  const void* input;  // FP32 before a norm
  void* normed;       // the input after it, where the norm runs as a step of its own
  const float2* aux;
  void* output;

  WARPFUSE_HOST_DEVICE bool has_norm() const { return norm.gain != nullptr; }
  WARPFUSE_HOST_DEVICE int pairs() const { return matrix.tiles * kTilePairs; }

  // What the matrix multiplies. Both pointers are read before the choice, or their addresses would
  // hold registers in a loop.
  template <class T>
  WARPFUSE_HOST_DEVICE const T* operand() const {
    const void *with_norm = normed, *without = input;
    return static_cast<const T*>(has_norm() ? with_norm : without);
  }
};

// A PostNorm, which needs a whole row. It may go on to run the norm of the Linear that follows.
struct AddNormOp {
  NormWeights post_norm;
  NormWeights next_norm;  // without a gain there is none
  float scale;
  int pitch;
  const float *branch, *residual;  // the second may be null, for zeros
  float* output;
  void* normed;

  WARPFUSE_HOST_DEVICE bool has_next_norm() const { return next_norm.gain != nullptr; }
};

// As NormWeights, for an RMSNorm over a head. The gain may be null.
struct HeadNorm {
  const float* gain;
  float epsilon, inverse_size;
};

// A norm over a head needs outputs from several tiles, so it cannot be a Linear's epilogue. Output
// gates lie between the queries and the keys, and leave as their sigmoids.
struct NormHeadsOp {
  HeadNorm norms[3];  // of the queries, the keys and the values
  CacheTarget target;
  int first_gate;  // as CacheTarget::first_key, which it equals without gates
  int pitch;
  const float* input;
  void* output;
};

// A pair of one head's output over one split of the keys, before the splits are merged.
struct alignas(16) SplitPair {
  float first, second;  // not yet divided by `sum`
  float maximum;        // of the scaled scores
  float sum;            // of the weights, relative to that maximum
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

struct AttentionOp {
  const void* cache;
  PageTables tables;
  CacheLayout layout;
  int window;
  Divisor group_items;  // decode's work items for one KV head of one split
  Divisor split_items;  // and for all KV heads
  int group_heads;      // query heads of one KV head
  int heads, head_size;
  float scale_log2;   // the scores' scale times log2(e)
  float value_scale;  // of a cache in FP8
  int first_gate;     // a column of the queries' buffer, or 0 without output gates
  int window_splits;  // if set, each row has this many splits, and Row::first_split is ignored
  int query_pitch, output_pitch;
  const float* sinks;  // [pair of the output]: its head's, times log2(e); may be null
  const void* queries;
  // In decode: this pass's keys and values, in the output of the op that appended them.
  InputColumns keys, values;
  SplitPair* splits;  // in decode: [Row::first_split + split][pair]
  void* output;
};

struct alignas(8) DecayWeights {
  float rate;  // exp(a_log)
  float dt_bias;
};

struct RecurrenceOp {
  StateTables tables;
  int first_block;
  DeltaShape shape;
  Divisor group;
  float query_scale;
  HeadNorm norm;
  const float4* convolution;  // [channel]
  const DecayWeights* decay;  // [value head]
  InputColumns channels, z, b, a;
  void* output;
  int output_pitch;

  WARPFUSE_HOST_DEVICE int key_channels() const { return shape.key_heads * shape.key_size; }
};

// A row's routing is a Choice for each rank, and then one with the shared expert's weight.
struct alignas(8) Choice {
  int expert;
  float weight;
};

inline constexpr int kRowChoices = 32;  // with the padding: one for each lane of a warp
static_assert(kMaxChosenExperts < kRowChoices);

struct RouteOp {
  int experts, chosen;
  bool renormalizes, gates_shared;
  const float* scales;     // [expert]; may be null
  NormWeights norm;        // of the gated ExpertsOp. For several rows it runs here
  int pitch, input_pitch;  // of the logits, and of the norm
  const float *logits, *input;
  void* normed;
  Choice* output;  // [row][kRowChoices]
};

// The experts' matrices may have groups of up to this size, and repeat the scale of a larger one.
inline constexpr int kLargestExpertGroup = 2 * kBlockColumns;

// A Linear with ChosenExperts. A gated one has a norm, and writes each rank's hidden units as a
// padded row. The other reads those, and adds up the ranks.
struct ExpertsOp {
  PackedMatrix matrix;  // of the first expert. The others follow it
  const float2* bias;   // [expert][pair]; may be null
  NormWeights norm;
  Divisor tiles;  // of one expert
  Divisor chosen;
  int experts;
  int chain_shift, chain_blocks;  // as decode/schedule.h says
  bool gated;
  bool adds_residual;
  Activation activation;
  float swiglu_limit;
  const void* input;
  void* normed;
  const Choice* routing;
  const float2 *residual, *shared;  // either may be null
  void* output;

  WARPFUSE_HOST_DEVICE int pairs() const { return matrix.tiles * kTilePairs; }  // of one expert
  WARPFUSE_HOST_DEVICE const std::byte* tile(int expert, int index) const {
    return matrix.tile(expert * matrix.tiles + index);
  }
};

enum class OpKind : uint8_t {
  kEmbed,
  kGather,
  kLinear,
  kAddNorm,
  kNormHeads,
  kAttention,
  kRecurrence,
  kRoute,
  kExperts,
};

struct alignas(16) Op {
  OpKind kind;
  int first_cta;  // takes the op's first work item in decode
  union {
    EmbedOp embed;
    GatherOp gather;
    LinearOp linear;
    AddNormOp add_norm;
    NormHeadsOp norm_heads;
    AttentionOp attention;
    RecurrenceOp recurrence;
    RouteOp route;
    ExpertsOp experts;
  };
};

// Calls `visit` with the member that the op's kind names.
WARPFUSE_DISPATCH
template <class AnyOp, class Visitor>
WARPFUSE_HOST_DEVICE void visit_op(AnyOp& op, Visitor visit) {
  switch (op.kind) {
    case OpKind::kLinear:
      return visit(op.linear);
    case OpKind::kAttention:
      return visit(op.attention);
    case OpKind::kNormHeads:
      return visit(op.norm_heads);
    case OpKind::kAddNorm:
      return visit(op.add_norm);
    case OpKind::kRecurrence:
      return visit(op.recurrence);
    case OpKind::kExperts:
      return visit(op.experts);
    case OpKind::kRoute:
      return visit(op.route);
    case OpKind::kGather:
      return visit(op.gather);
    case OpKind::kEmbed:
      return visit(op.embed);
  }
  __builtin_unreachable();
}

struct Row {
  int32_t token;  // or the complement of its place in EmbedOp::slot_tokens
  int32_t position;
  int32_t slot;

  int32_t first_fresh;  // the lowest position of this sequence that this pass writes
  int32_t residual;     // its row in the residual stream: its own index, except in a lone head
  int32_t first_split;  // in decode: where its split 0 would lie among those of all rows

  // Positions, for a recurrent state. Only those of a sequence's first row in the pass count.
  int32_t absorbed;     // as RecurrentState::position, less any rows that StateWrites deferred
  int32_t first_guess;  // or the end of its segment, or `absorbed` if the write is deferred
};

// As Rollback says. `misses` has those of each slot, or is null.
WARPFUSE_HOST_DEVICE Row rolled_back(Row row, const int32_t* misses) {
  if (misses == nullptr) return row;
  const int count = misses[row.slot];
  row.position -= count, row.first_fresh -= count, row.first_guess -= count;
  const int most_absorbed = row.position < row.first_guess ? row.position : row.first_guess;
  if (row.absorbed > most_absorbed) row.absorbed = most_absorbed;
  return row;
}

// What attention takes a row for if it sees its whole block: the block's last, with every key in
// the cache already.
inline Row as_last_of_block(Row row) {
  row.position = row.first_guess - 1;
  row.first_fresh = row.first_guess;
  return row;
}

}  // namespace warpfuse::cuda
