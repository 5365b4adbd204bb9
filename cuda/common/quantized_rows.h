// The operands of a GEMM whose inputs are quantised too.
#pragma once

#include <cstdint>

#include "cuda/common/packed_matrix.h"
#include "model/spec.h"
#include "quant/row_quantizer.h"

namespace warpfuse::cuda {

// The W8A8 GEMM takes this many columns at once: its K tile.
inline constexpr int kByteTileColumns = kBlockRowBytes;

// A CTA holds the row that it quantises in registers.
inline constexpr int kMaxQuantizedInputs = 1 << 16;

// The inputs of a W8A8 GEMM, padded to whole blocks. Every 16 codes lie in the order of the
// weights' codes: word t has columns 2t, 2t + 1, 2t + 8 and 2t + 9.
//
// An INT8 level is its code, plus 256 times a second one where outliers are kept. Those follow in a
// plane of their own, and the GEMM skips the K tiles in which all of its rows have only zeros.
struct QuantizedRows {
  uint8_t* codes;           // [low, high][row][column]
  float* scales;            // [row], with room for whole tiles
  uint64_t* outlier_tiles;  // [row]: a bit for each K tile
};

static_assert(kMaxHiddenSize <= 64 * kByteTileColumns);  // outliers are kept only behind a norm

// What a Linear's prompt rows multiply, if they quantise their inputs.
struct QuantizedProduct {
  RowQuantizer inputs;
  PackedMatrix matrix;
  bool per_channel;

  WARPFUSE_HOST_DEVICE explicit operator bool() const { return inputs.type != QuantType::kNone; }
  int planes() const { return inputs.keeps_outliers ? 2 : 1; }
};

}  // namespace warpfuse::cuda
