// The temporary folder in which a target writes the files that a parser reads.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace warpfuse::fuzz {

// It is removed when the process exits.
const std::filesystem::path& scratch_folder();

// Without bytes, the file is left missing.
std::filesystem::path write_scratch(std::string_view name, std::string_view bytes);

// The bytes of a .safetensors file.
std::string safetensors_bytes(std::string_view header, std::string_view data);

}  // namespace warpfuse::fuzz
