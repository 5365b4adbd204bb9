// Text that remembers, through normalising, what the input knew about each of its bytes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/byte_range.h"

namespace warpfuse {

struct MarkedText {
  static constexpr uint8_t kPlain = 1;    // from a range in which special tokens stay text
  static constexpr uint8_t kOpening = 2;  // from the first byte of the input
  static constexpr uint8_t kLiteral = 4;  // from one in which the other added tokens do too

  std::string bytes;
  std::vector<uint8_t> marks;  // one for each byte

  std::span<const uint8_t> marks_of(ByteRange range) const {
    return std::span(marks).subspan(range.begin, range.size());
  }

  void append(const MarkedText& source, ByteRange range) {
    bytes += range.of(source.bytes);
    const auto copied = source.marks_of(range);
    marks.insert(marks.end(), copied.begin(), copied.end());
  }

  // Every byte of `replacement` takes all the marks of the range that it stands for.
  void append_in_place_of(const MarkedText& source, ByteRange range, std::string_view replacement) {
    uint8_t combined = 0;
    for (const uint8_t mark : source.marks_of(range)) combined |= mark;
    bytes += replacement;
    marks.resize(bytes.size(), combined);
  }

  MarkedText slice(ByteRange range) const {
    MarkedText part;
    part.append(*this, range);
    return part;
  }
};

}  // namespace warpfuse
