#include "checkpoint/quantized/words.h"

#include <algorithm>

#include "core/math.h"

namespace warpfuse {
namespace {

void unpack_nibbles(const uint8_t* __restrict from, int64_t count, uint8_t* __restrict to) {
  for (int64_t pair = 0; pair < count / 2; ++pair) {
    to[2 * pair] = from[pair] & 0xf;
    to[2 * pair + 1] = from[pair] >> 4;
  }
  if (count % 2 != 0) to[count - 1] = from[count / 2] & 0xf;
}

}  // namespace

void unpack_rows(const uint8_t* words, int bits, int rows, int columns, uint8_t* to) {
  const int64_t row_bytes = ceil_div(columns, 32 / bits) * kWordBytes;
  for (int64_t row = 0; row < rows; ++row) {
    if (bits == 4) {
      unpack_nibbles(words + row * row_bytes, columns, to + row * columns);
    } else {
      std::memcpy(to + row * columns, words + row * row_bytes, columns);
    }
  }
}

std::vector<uint32_t> transpose_words(const uint8_t* words, int lines, int width, int first,
                                      int count) {
  // Lines often lie a power of two apart, so only as many stay in the cache as it has ways.
  constexpr int64_t kTile = 8;
  std::vector<uint32_t> columns(static_cast<size_t>(count) * lines);
  for (int64_t tile = 0; tile < lines; tile += kTile) {
    const int64_t end = std::min<int64_t>(tile + kTile, lines);
    for (int64_t column = 0; column < count; ++column) {
      for (int64_t line = tile; line < end; ++line) {
        columns[column * lines + line] = load_word(words, line * width + first + column);
      }
    }
  }
  return columns;
}

}  // namespace warpfuse
