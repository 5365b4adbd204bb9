// The "post_processor" of tokenizer.json: the special tokens that surround a text.
#pragma once

#include <cstdint>
#include <vector>

#include "core/json.h"

namespace warpfuse {

struct PostProcessor {
  // Throws ModelError.
  explicit PostProcessor(const Json& post_processor);

  std::vector<int32_t> before, after;
};

}  // namespace warpfuse
