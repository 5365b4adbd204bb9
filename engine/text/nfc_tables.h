// The Unicode data behind NFC. write_nfc_tables.py defines it during the build.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace warpfuse {

struct NfcCharacter {
  char32_t code;
  uint8_t combining_class;
  bool joins_previous;                    // may compose with, or sort before, what precedes it
  std::array<char32_t, 5> decomposition;  // full and canonical; ends at a zero
};

struct NfcComposition {
  char32_t first, second, composite;
};

// Sorted by code. A character without a row has class 0, joins nothing and does not decompose.
std::span<const NfcCharacter> nfc_characters();

// Sorted by first, then second.
std::span<const NfcComposition> nfc_compositions();

}  // namespace warpfuse
