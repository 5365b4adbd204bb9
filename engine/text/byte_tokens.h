// The two ways in which a vocabulary spells raw bytes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace warpfuse {

// Byte-level: a printable Latin-1 byte stands for itself, and the others count up from U+0100.
inline constexpr std::array<char32_t, 256> kByteLevelAlphabet = [] {
  std::array<char32_t, 256> alphabet{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < alphabet.size(); ++byte) {
    const bool printable = (byte >= '!' && byte <= '~') || (byte >= 0xA1 && byte != 0xAD);
    alphabet[byte] = printable ? byte : spare++;
  }
  return alphabet;
}();

// Byte fallback: "<0x0A>" stands for a newline.
inline std::string fallback_token(uint8_t byte) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  return {'<', '0', 'x', kDigits[byte / 16], kDigits[byte % 16], '>'};
}

}  // namespace warpfuse
