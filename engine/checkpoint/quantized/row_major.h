// The layouts that keep a matrix as [outputs, inputs]: compressed-tensors' and FP8's.
#pragma once

#include "checkpoint/quantized/scheme.h"

namespace warpfuse {

extern const Layout kPackedIntegers;  // offset to be unsigned, and packed in words
extern const Layout kSignedBytes;
extern const Layout kFp8Bytes;
extern const Layout kFp8BytesScaleInv;  // whose scales multiply too, in spite of their name

}  // namespace warpfuse
