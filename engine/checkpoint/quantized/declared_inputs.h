// How a checkpoint means the inputs of a module to be quantised.
#pragma once

#include "checkpoint/quantized/stored_module.h"
#include "quant/row_quantizer.h"

namespace warpfuse {

// Has a fixed scale only where the module stores a single one, with no zero point but 0.
RowQuantizer read_declared_inputs(const StoredModule& module);

}  // namespace warpfuse
