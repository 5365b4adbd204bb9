// A part of a text.
#pragma once

#include <cstddef>
#include <string_view>

namespace warpfuse {

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  bool empty() const { return begin >= end; }
  std::string_view of(std::string_view text) const { return text.substr(begin, size()); }
};

}  // namespace warpfuse
