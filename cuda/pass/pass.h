// What the kernels that take a launch for each op are given: their rows, and where they run.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/ops.h"
#include "cuda/pass/quantized_rows.h"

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

}  // namespace warpfuse::cuda
