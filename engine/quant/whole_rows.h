// The host's loops over a row that a RowQuantizer takes as a whole.
#pragma once

#include <span>

#include "quant/row_quantizer.h"

namespace warpfuse {

// NaN if any value is.
float largest_magnitude(std::span<const float> row);

// Gives the codes of one output's weights, and returns their scale, which reaches to `largest`.
// The type is one of kQuantTypes.
GroupScale quantize_weights(QuantType type, std::span<const float> row, float largest, uint8_t* to);

// Replaces each input of a prompt row by its level times the row's scale.
void round_inputs(RowQuantizer quantizer, std::span<float> row);

}  // namespace warpfuse
