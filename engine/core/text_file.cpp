#include "core/text_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <system_error>

#include "core/error.h"

namespace warpfuse {
namespace {

constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";
constexpr std::string_view kLittleEndianMark = "\xFF\xFE";
constexpr std::string_view kBigEndianMark = "\xFE\xFF";

[[noreturn]] void fail_to_decode(std::string_view source, std::string_view encoding,
                                 std::string_view good_part) {
  fail<Error>(source, " is not ", encoding, " text (line ", std::ranges::count(good_part, '\n') + 1,
              "); save it as UTF-8");
}

bool is_surrogate(char32_t code) { return code >= 0xD800 && code <= 0xDFFF; }

void append_character(std::string& text, char32_t code) {
  constexpr std::array<char32_t, 4> kLeadBits = {0x00, 0xC0, 0xE0, 0xF0};
  const int trailing = int{code >= 0x80} + int{code >= 0x800} + int{code >= 0x10000};
  text += static_cast<char>(kLeadBits[trailing] | (code >> (6 * trailing)));
  for (int shift = 6 * (trailing - 1); shift >= 0; shift -= 6) {
    text += static_cast<char>(0x80 | ((code >> shift) & 0x3F));
  }
}

std::string from_utf16(std::string_view bytes, std::string_view source) {
  const size_t high = bytes.starts_with(kBigEndianMark) ? 0 : 1;
  std::string text;
  size_t offset = kBigEndianMark.size();
  const auto next_unit = [&]() -> char32_t {
    if (offset + 2 > bytes.size()) fail_to_decode(source, "UTF-16", text);
    const std::string_view unit = bytes.substr(offset, 2);
    offset += 2;
    return static_cast<uint8_t>(unit[high]) << 8 | static_cast<uint8_t>(unit[1 - high]);
  };
  while (offset < bytes.size()) {
    char32_t code = next_unit();
    if (is_surrogate(code)) {
      const char32_t second = next_unit();
      if (code >= 0xDC00 || second < 0xDC00 || second > 0xDFFF) {
        fail_to_decode(source, "UTF-16", text);
      }
      code = 0x10000 + ((code - 0xD800) << 10) + (second - 0xDC00);
    }
    append_character(text, code);
  }
  return text;
}

// Bytes in the character that starts `text`, or 0 if it is malformed.
size_t character_size(std::string_view text) {
  constexpr std::array<char32_t, 5> kLowestCode = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<uint8_t>(text.front());
  if (lead < 0x80) return 1;
  const auto size = static_cast<size_t>(std::countl_one(lead));
  if (size < 2 || size > 4 || size > text.size()) return 0;
  char32_t code = lead & (0x7FU >> size);
  for (const char byte : text.substr(1, size - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3F);
  }
  return code >= kLowestCode[size] && code <= 0x10FFFF && !is_surrogate(code) ? size : 0;
}

// A zero byte is the sign of a binary file, or of UTF-16 without its mark.
void check_utf8(std::string_view text, std::string_view source) {
  for (size_t offset = 0; offset < text.size();) {
    const size_t size = character_size(text.substr(offset));
    if (size == 0 || text[offset] == '\0') fail_to_decode(source, "UTF-8", text.substr(0, offset));
    offset += size;
  }
}

void drop_returns_before_newlines(std::string& text) {
  size_t kept = 0;
  for (size_t offset = 0; offset < text.size(); ++offset) {
    if (text[offset] != '\r' || text[offset + 1] != '\n') text[kept++] = text[offset];
  }
  text.resize(kept);
}

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

std::string decode_text(std::string_view bytes, std::string_view source) {
  std::string text;
  if (bytes.starts_with(kLittleEndianMark) || bytes.starts_with(kBigEndianMark)) {
    text = from_utf16(bytes, source);
  } else {
    text = bytes.substr(bytes.starts_with(kUtf8Mark) ? kUtf8Mark.size() : 0);
  }
  check_utf8(text, source);
  drop_returns_before_newlines(text);
  return text;
}

std::string read_text_file(const std::filesystem::path& path) {
  const std::unique_ptr<std::FILE, CloseFile> file(std::fopen(path.c_str(), "rbe"));
  std::string bytes;
  std::array<char, 16384> block{};
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
  }
  if (!file || std::ferror(file.get()) != 0) {
    const std::string cause = std::generic_category().message(errno);
    fail<Error>("cannot read ", path.string(), ": ", cause, "; check the path");
  }
  return decode_text(bytes, path.string());
}

}  // namespace warpfuse
