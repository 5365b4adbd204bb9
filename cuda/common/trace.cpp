#include "cuda/common/trace.h"

// Some installations of the toolkit leave it out.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
static void nvtxRangePushA(const char* /*name*/) {}
static void nvtxRangePop() {}
#endif

namespace warpfuse::cuda {

TraceRange::TraceRange(const char* name) { nvtxRangePushA(name); }

TraceRange::~TraceRange() { nvtxRangePop(); }

}  // namespace warpfuse::cuda
