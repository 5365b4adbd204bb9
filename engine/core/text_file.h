// Text files as editors save them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace warpfuse {

// Turns UTF-8, or UTF-16 with a byte-order mark, into valid UTF-8 with no mark and with CRLF as LF.
// Anything else throws an Error that names `source` and the line.
std::string decode_text(std::string_view bytes, std::string_view source);

// Decodes a whole file or pipe. Throws Error.
std::string read_text_file(const std::filesystem::path& path);

// Decodes one of a model's files. Throws ModelError, also as a MappedFile does.
std::string read_model_text(const std::filesystem::path& path);

}  // namespace warpfuse
