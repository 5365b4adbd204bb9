// Running ops with a launch each, for any number of rows: prompts, and every row in FP32.
#pragma once

#include <span>
#include <vector>

#include "cuda/runtime/row_kernels.h"

namespace warpfuse::cuda {

// Where a prompt's rows that nobody wants may be dropped, in ops.
struct RowDrop {
  size_t all_from;              // if no row is wanted, the pass ends here
  size_t some_from;             // past attention, whose tiles need consecutive rows
  std::vector<RowBuffer> live;  // the values whose wanted rows go on from there
};

// Chooses the kernels, before the first run.
void prepare_prefill(PassContext& context, std::span<const PassOp> ops);

void run_prefill(const PassContext& context, std::span<const PassOp> ops, const Pass& pass);

// The same for all ops but the head, of whose result only the `wanted` rows matter. Sets where each
// one's residual is left.
void run_layers(const PassContext& context, std::span<const PassOp> ops, const RowDrop& drop,
                Pass pass, std::span<Row> wanted);

}  // namespace warpfuse::cuda
