// Reading and writing UTF-8.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace warpfuse::utf8 {

constexpr bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

// Bytes in a character that starts with `lead`, or 0 if none does.
constexpr size_t size_from_lead(char lead) {
  const auto byte = static_cast<uint8_t>(lead);
  if (byte < 0x80) return 1;
  if (byte < 0xC2 || byte > 0xF4) return 0;
  return size_t{2} + size_t{byte >= 0xE0} + size_t{byte >= 0xF0};
}

// Whether `byte` can come next in a character that has begun with `unfinished`.
constexpr bool may_follow(std::string_view unfinished, char byte) {
  if (!is_continuation(byte)) return false;
  if (unfinished.size() > 1) return true;
  // The second byte rules out overlong forms, surrogates and codes above U+10FFFF.
  const auto second = static_cast<uint8_t>(byte);
  const auto lead = static_cast<uint8_t>(unfinished.front());
  return !((lead == 0xE0 && second < 0xA0) || (lead == 0xED && second >= 0xA0) ||
           (lead == 0xF0 && second < 0x90) || (lead == 0xF4 && second >= 0x90));
}

// Bytes before the first malformed or unfinished character; all of them if there is none.
constexpr size_t valid_size(std::string_view text) {
  size_t offset = 0;
  while (offset < text.size()) {
    const size_t size = size_from_lead(text[offset]);
    if (size == 0 || size > text.size() - offset) return offset;
    for (size_t i = 1; i < size; ++i) {
      if (!may_follow(text.substr(offset, i), text[offset + i])) return offset;
    }
    offset += size;
  }
  return offset;
}

inline void append(std::string& text, char32_t code) {
  constexpr std::array<char32_t, 4> kLeadBits = {0x00, 0xC0, 0xE0, 0xF0};
  const int trailing = int{code >= 0x80} + int{code >= 0x800} + int{code >= 0x10000};
  text += static_cast<char>(kLeadBits[trailing] | (code >> (6 * trailing)));
  for (int shift = 6 * (trailing - 1); shift >= 0; shift -= 6) {
    text += static_cast<char>(0x80 | ((code >> shift) & 0x3F));
  }
}

// The functions below take valid UTF-8, and an offset with a character on that side of it.

constexpr std::string_view character_at(std::string_view text, size_t offset) {
  return text.substr(offset, size_from_lead(text[offset]));
}

constexpr std::string_view character_before(std::string_view text, size_t offset) {
  size_t begin = offset - 1;
  while (is_continuation(text[begin])) --begin;
  return text.substr(begin, offset - begin);
}

constexpr char32_t code_of(std::string_view character) {
  char32_t code = static_cast<uint8_t>(character.front());
  if (character.size() > 1) code &= 0x7FU >> character.size();
  for (const char byte : character.substr(1))
    code = code << 6 | (static_cast<uint8_t>(byte) & 0x3F);
  return code;
}

template <class Visit>
constexpr void for_each_character(std::string_view text, const Visit& visit) {
  for (size_t offset = 0; offset < text.size(); offset += size_from_lead(text[offset])) {
    visit(character_at(text, offset));
  }
}

}  // namespace warpfuse::utf8
