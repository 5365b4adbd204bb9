// What the kernels that take a launch for each op are given: their rows, and where they run.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/common/ops.h"
#include "cuda/common/quantized_rows.h"

namespace warpfuse::cuda {

inline constexpr int kQueryTileRows = 64;
inline constexpr int kSm90QueryRows = 128;
inline constexpr int kLargestGemmRows = 256;

// Consecutive rows of one sequence, which share their loads in attention.
struct QueryTile {
  int first_row;
  int rows;
};

// The rows of one forward pass.
struct Pass {
  const Row* rows;  // in device memory, like `tiles`
  int row_count;
  const QueryTile* tiles;
  int tile_count;
  const Row* block_rows;  // for an op that sees whole blocks: each as_last_of_block()
};

// A Linear's split-K sums. Adding them in their order, and then the bias, gives what its epilogue
// starts from.
struct PartialSums {
  static constexpr int kMostSplits = 8;

  const float2* data;  // [split][row][pair]
  const float2* bias;  // may be null
  int splits;
  int row_count;
  int pairs;

  WARPFUSE_HOST_DEVICE const float2* row(int split, int index) const {
    return data +
           size_t{static_cast<unsigned>(split * row_count + index)} * static_cast<unsigned>(pairs);
  }
};

// The choices of a pass by expert, in no fixed order. A choice is row × chosen + rank.
struct ExpertLists {
  int* counts;   // [kMaxExperts]; zeros between layers
  int* choices;  // [expert][capacity]
  int capacity;
};

// An op as prefill and wide decode launch it.
struct PassOp : Op {
  QuantizedProduct quantized;  // empty, except for some Linears
  const char* name;            // for profilers
  int block_size = 0;          // as in Attention

  Pass rows_of(Pass pass) const {
    if (block_size > 0) pass.rows = pass.block_rows;
    return pass;
  }
};

struct LaunchContext {
  int multiprocessors;
  cudaStream_t stream;
  bool sm90 = false;  // the GPU runs the code that was compiled for sm_90a
  bool sm75 = false;  // or that for sm_75
};

struct PassContext : LaunchContext {
  DType dtype;
  const void* zeros;  // a head chunk of them
  QuantizedRows quantized_rows;
  float* squares;           // of a SplitNorm
  float2* partial_sums;     // of wide decode's split-K,
  float4* stream_k_sums;    // and the mailboxes of its stream-K
  void* dequantized_cache;  // in each page of a cache in FP8: room for one layer in 16 bits
  void* chunk_scratch;      // of the chunked delta rule
  ExpertLists expert_lists;
  float2* expert_results;  // [choice][pair], before they are added up
  size_t shared_bytes;     // that a CTA may use
  bool sm90_attention = false;

  int query_tile_rows() const { return sm90_attention ? kSm90QueryRows : kQueryTileRows; }
};

}  // namespace warpfuse::cuda
