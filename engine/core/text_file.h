// Text files, which are UTF-8.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace warpfuse {

// Drops a byte-order mark, and reads CRLF as LF. What is not UTF-8 throws an Error that names
// `source` and the line.
std::string decode_text(std::string_view bytes, std::string_view source);

// Decodes one of a model's files. Throws ModelError, also as a MappedFile does.
std::string read_model_text(const std::filesystem::path& path);

}  // namespace warpfuse
