// What the kernels that take a launch for each op are given: their rows, and where they run.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/common/ops.h"
#include "quant/row_quantizer.h"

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

// The W8A8 GEMM takes this many columns at once: its K tile.
inline constexpr int kByteTileColumns = kBlockRowBytes;

// A CTA holds the row that it quantises in registers.
inline constexpr int kMaxQuantizedInputs = 1 << 16;

// The inputs of a W8A8 GEMM, padded to whole blocks. Every 16 codes lie in the order of the
// weights' codes: word t has columns 2t, 2t + 1, 2t + 8 and 2t + 9.
//
// An INT8 level is its code, plus 256 times a second one where outliers are kept. Those follow in a
// plane of their own, and the GEMM skips the K tiles in which all of its rows have only zeros.
struct QuantizedRows {
  uint8_t* codes;           // [low, high][row][column]
  float* scales;            // [row], with room for whole tiles
  uint64_t* outlier_tiles;  // [row]: a bit for each K tile
};

static_assert(kMaxHiddenSize <= 64 * kByteTileColumns);  // outliers are kept only behind a norm

// What a Linear's prompt rows multiply, if they quantise their inputs.
struct QuantizedProduct {
  RowQuantizer inputs;
  PackedMatrix matrix;
  bool per_channel;

  WARPFUSE_HOST_DEVICE explicit operator bool() const { return inputs.type != QuantType::kNone; }
  int planes() const { return inputs.keeps_outliers ? 2 : 1; }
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

struct PrefillOp : Op {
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
