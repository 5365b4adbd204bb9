// The kernels of each instruction set. Calling those that the processor lacks kills the process.
#pragma once

#include "cpu/kernels.h"

namespace warpfuse::cpu {

extern const Kernels kAvx512Kernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kNeonKernels;
extern const Kernels kPortableKernels;

}  // namespace warpfuse::cpu
