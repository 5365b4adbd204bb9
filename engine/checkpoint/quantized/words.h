// Codes that are packed into 32-bit words, lowest bits first. No pointer need be aligned.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

namespace warpfuse {

inline constexpr int64_t kWordBytes = sizeof(uint32_t);

inline uint32_t load_word(const uint8_t* words, int64_t index) {
  uint32_t word = 0;
  std::memcpy(&word, words + index * kWordBytes, sizeof word);
  return word;
}

inline int code_in(uint32_t word, int bits, int index) {
  return static_cast<int>(word >> (index * bits) & ((1U << bits) - 1));
}

// Gives a byte for each code of `rows` rows, each of which starts a new word.
void unpack_rows(const uint8_t* words, int bits, int rows, int columns, uint8_t* to);

// Takes `count` columns from `first` on out of [lines][width] words. Gives [count][lines].
std::vector<uint32_t> transpose_words(const uint8_t* words, int lines, int width, int first,
                                      int count);

}  // namespace warpfuse
