#include "cuda/trace.h"

// Some installations of the toolkit leave it out.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
static void nvtxRangePushA(const char* /*name*/) {}
static void nvtxRangePop() {}
#endif

namespace warpfuse::cuda {
namespace {

const char* stage_name(const LinearOp& op) {
  if (op.sink.cache != nullptr) return "qkv";
  if (op.finish == Finish::kStore) return "head";
  if (op.finish != Finish::kAddToResidual) return "up";
  return op.source == Input::kAttention ? "out" : "down";
}

const char* stage_name(const Op& op) {
  if (op.kind == OpKind::kLinear) return stage_name(op.linear);
  if (op.kind == OpKind::kAttention) return "attention";
  if (op.kind == OpKind::kNormHeads) return "head_norms";
  return op.kind == OpKind::kGather ? "gather" : "embed";
}

}  // namespace

TraceRange::TraceRange(const char* name) { nvtxRangePushA(name); }
TraceRange::TraceRange(const Op& stage) : TraceRange(stage_name(stage)) {}
TraceRange::~TraceRange() { nvtxRangePop(); }

}  // namespace warpfuse::cuda
