#include "core/text_file.h"

#include <algorithm>

#include "core/error.h"
#include "core/mapped_file.h"
#include "core/utf8.h"

namespace warpfuse {

std::string decode_text(std::string_view bytes, std::string_view source) {
  constexpr std::string_view kByteOrderMark = "\uFEFF";
  if (const size_t valid = utf8::valid_size(bytes); valid < bytes.size()) {
    fail<Error>(source, " is not UTF-8 text (line ",
                std::ranges::count(bytes.substr(0, valid), '\n') + 1,
                "); convert it with `iconv -f ENCODING -t UTF-8`");
  }
  std::string text(bytes.substr(bytes.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
  size_t kept = 0;
  for (size_t offset = 0; offset < text.size(); ++offset) {
    if (text[offset] != '\r' || text[offset + 1] != '\n') text[kept++] = text[offset];
  }
  text.resize(kept);
  return text;
}

std::string read_model_text(const std::filesystem::path& path) {
  const MappedFile file(path);
  std::string text;
  try {
    text = decode_text(file.text(), path.string());
  } catch (const Error& error) {
    fail<ModelError>(error.what(), ", or download it again");
  }
  file.check_unchanged();
  return text;
}

}  // namespace warpfuse
