// The host's loops over a row that a RowQuantizer takes as a whole.
#pragma once

#include <span>

#include "quant/row_quantizer.h"

namespace warpfuse {

// Gives the codes of one output's weights, and returns their scale.
GroupScale quantize_weights(Codes codes, std::span<const float> row, uint8_t* to);

// Replaces each input of a prompt row by its level times the row's scale.
void round_inputs(RowQuantizer quantizer, std::span<float> row);

}  // namespace warpfuse
