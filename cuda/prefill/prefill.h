// Running ops with a launch each, for any number of rows: prompts, and every row in FP32.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "cuda/ops.h"

namespace warpfuse::cuda {

inline constexpr int kQueryTileRows = 64;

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

struct PrefillContext {
  DType precision;
  int multiprocessors;
  cudaStream_t stream;
  Workspace space;
};

// Once per device, before the first run.
void prepare_prefill(const PrefillContext& context);

void run_prefill(const PrefillContext& context, std::span<const Op> ops, const Pass& pass);

}  // namespace warpfuse::cuda
