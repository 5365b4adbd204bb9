// From a plan's stages to ops.
#pragma once

#include <optional>
#include <vector>

#include "core/arena.h"
#include "cuda/common/pass.h"
#include "cuda/runtime/page_layout.h"
#include "cuda/runtime/uploader.h"
#include "model/backend.h"

namespace warpfuse::cuda {

struct LoweredPlan;

// The arenas' memory starts as zeros.
struct LoweringTarget {
  Arena& weights;
  Arena& scratch;  // for tables, whose size follows the context
  const PageLayout& page;
  std::byte* pool;     // may be null without an uploader
  Uploader* uploader;  // null to lay the memory out without filling it
  int ctas;
  const LoweredPlan* model = nullptr;  // for a drafter, which shares its tables
};

// Every stage but Sample, not yet bound to buffers. The last op is the head.
struct LoweredPlan {
  std::vector<PassOp> ops;
  Dataflow dataflow;          // has a step for each op, and values of its own after the plan's
  size_t drop_rows_from = 0;  // the first op of that stage of the plan's
  int32_t* page_tables;       // [cache group][slot][table_pitch], and then those of the states
  size_t table_entries;       // in all
  int table_pitch;
  StateTables state_tables;
  void* dequantized_cache;  // as in PassContext
  std::optional<ValueId> imported, exported;
  const int32_t* logit_of = nullptr;  // as in Sample
  bool maps_logits = false;           // also without an uploader
};

LoweredPlan lower(const Plan& plan, const BackendConfig& config, const LoweringTarget& target);

}  // namespace warpfuse::cuda
