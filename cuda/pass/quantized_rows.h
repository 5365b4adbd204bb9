// The inputs of a Linear whose prompt rows are quantised, as the GEMM reads them.
#pragma once

#include <cstdint>

#include "cuda/ops.h"
#include "quant/row_quantizer.h"

namespace warpfuse::cuda {

// Bytes of a row that the GEMM takes at once.
inline constexpr int kSpanColumns = kLineBytes;
inline constexpr int kLargestGemmRows = 256;

// A CTA holds the row that it quantises in registers.
inline constexpr int kMaxQuantizedInputs = 1 << 16;

// A row has a line of codes, in whole blocks. Every 16 of them lie in the order of the weights'
// codes: word t has columns 2t, 2t + 1, 2t + 8 and 2t + 9.
//
// An INT8 level is its code, plus 256 times a second one where outliers are kept. Those follow in
// lines of their own, and the GEMM skips the spans in which all of a tile's rows have only zeros.
struct QuantizedRows {
  uint8_t* codes;           // [low, high][row of the pass][column]
  float* scales;            // [row], with room for whole tiles
  uint64_t* outlier_spans;  // [row]: a bit for each span
};

static_assert(kMaxHiddenSize <= 64 * kSpanColumns);  // outliers are kept only behind a norm

// What a Linear's prompt rows multiply, if they quantise their inputs.
struct QuantizedProduct {
  RowQuantizer inputs;
  PackedMatrix matrix;
  bool per_channel;

  WARPFUSE_HOST_DEVICE explicit operator bool() const { return inputs.codes != Codes::kNone; }
  int code_lines() const { return inputs.keeps_outliers ? 2 : 1; }
};

}  // namespace warpfuse::cuda
