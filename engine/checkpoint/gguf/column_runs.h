// Reordering a matrix's columns without changing a weight.
#pragma once

#include <cstdint>
#include <vector>

#include "quant/matrix.h"

namespace warpfuse::gguf {

// The columns are in as many runs of equal width as `runs` has entries, and run i of the result is
// run runs[i] of `source`. Codes are kept if that width is a multiple of kSmallestGroup.
Matrix gather_column_runs(const Matrix& source, std::vector<int32_t> runs);

}  // namespace warpfuse::gguf
