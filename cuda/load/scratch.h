// All device memory that is neither weights nor cache.
#pragma once

#include "core/arena.h"
#include "cuda/ops.h"
#include "cuda/prefill/prefill.h"
#include "cuda/sampling/sampler.h"
#include "model/backend.h"

namespace warpfuse::cuda {

// A batch's rows that run with a launch per op are listed in memory, in this form on both sides.
struct RowLists {
  Row* rows;
  Row* head_rows;  // those with an Output
  QueryTile* tiles;

  static RowLists place(const BackendConfig& config, Arena& arena);
};

struct Scratch {
  Workspace space;
  RowLists lists;
  Op* ops;
  uint64_t* arrivals;
  DrawScratch* draws;
  float* biases;   // [slot][logits_pitch]
  uint32_t* uses;  // [slot][logits_pitch]

  // The arena's memory starts as zeros.
  static Scratch place(const Dimensions& dimensions, const BackendConfig& config, size_t op_count,
                       Arena& arena);
};

}  // namespace warpfuse::cuda
