#include "core/text_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <system_error>

#include "core/error.h"
#include "core/handle.h"
#include "core/mapped_file.h"
#include "core/utf8.h"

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
    utf8::append(text, code);
  }
  return text;
}

// A zero byte is the sign of a binary file, or of UTF-16 without its mark.
void check_utf8(std::string_view text, std::string_view source) {
  const size_t good = std::min(utf8::valid_size(text), text.find('\0'));
  if (good < text.size()) fail_to_decode(source, "UTF-8", text.substr(0, good));
}

void drop_returns_before_newlines(std::string& text) {
  size_t kept = 0;
  for (size_t offset = 0; offset < text.size(); ++offset) {
    if (text[offset] != '\r' || text[offset + 1] != '\n') text[kept++] = text[offset];
  }
  text.resize(kept);
}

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
  const Handle<std::FILE*, std::fclose> file(std::fopen(path.c_str(), "rbe"));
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

std::string read_model_text(const std::filesystem::path& path) {
  const MappedFile file(path);
  try {
    return decode_text(file.text(), path.string());
  } catch (const Error& error) {
    fail<ModelError>(error.what(), ", or download it again");
  }
}

}  // namespace warpfuse
