// A sequence's tokens by position, without a copy.
#pragma once

#include <cstdint>
#include <span>

namespace warpfuse {

struct TokenHistory {
  std::span<const int32_t> prompt, output;

  int size() const { return static_cast<int>(prompt.size() + output.size()); }
  int32_t operator[](size_t position) const {
    return position < prompt.size() ? prompt[position] : output[position - prompt.size()];
  }
};

}  // namespace warpfuse
