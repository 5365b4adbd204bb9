// Running ops with a launch each, for any number of rows: prompts, and every row in FP32.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "cuda/ops.h"
#include "cuda/prefill/quantized_rows.h"

namespace warpfuse::cuda {

inline constexpr int kQueryTileRows = 64;
inline constexpr int kHopperQueryRows = 128;

// Consecutive rows of one sequence, which share their loads in attention.
struct QueryTile {
  int first_row;
  int rows;
};

struct Pass {
  const Row* rows;  // in device memory, like `tiles`
  int row_count;
  const QueryTile* tiles;
  int tile_count;
};

struct PrefillOp : Op {
  QuantizedProduct quantized;  // empty, except for some Linears
};

// An RMSNorm commutes with the product, so it can be split between two GEMMs. The one that adds to
// the residual also writes it times the gain, with its sums of squares. The next scales its
// results.
struct SplitNorm {
  float* squares;          // [block of columns][row]
  const float* next_gain;  // if this GEMM starts one
  bool finishes;

  WARPFUSE_HOST_DEVICE static int pitch(const Pass& pass) {
    return round_up(pass.row_count, kLargestGemmRows);
  }
};

struct LaunchContext {
  int multiprocessors;
  cudaStream_t stream;
  bool hopper = false;  // the sm_90a code is running
};

struct PrefillContext : LaunchContext {
  DType precision;
  Workspace space;
  QuantizedRows quantized_rows;
  float* squares;       // of a SplitNorm
  void* widened_cache;  // one layer of a cache in FP8, in 16 bits

  // The copy engine needs each head aligned to 16 bytes.
  bool attends_with_wgmma() const { return hopper && space.head_size % 8 == 0; }
  int query_tile_rows() const { return attends_with_wgmma() ? kHopperQueryRows : kQueryTileRows; }
};

// Chooses the kernels, before the first run.
void prepare_prefill(PrefillContext& context);

void run_prefill(const PrefillContext& context, std::span<const PrefillOp> ops, const Pass& pass);

// The same for all ops but the head. Beyond the last layer's keys and values only the `wanted` rows
// matter, so the others may be dropped. Sets where each one's residual is left.
void run_layers(const PrefillContext& context, std::span<const PrefillOp> ops, Pass pass,
                std::span<Row> wanted);

}  // namespace warpfuse::cuda
