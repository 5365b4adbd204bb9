// Unicode Normalization Form C.
#pragma once

#include "text/marked_text.h"

namespace warpfuse {

MarkedText to_nfc(const MarkedText& text);

}  // namespace warpfuse
