// Which files are GGUF models, and how the parts of a split one are named.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

namespace warpfuse::gguf {

// By its first bytes, or by its extension, so that a damaged one is still explained as GGUF.
bool is_gguf(const std::filesystem::path& file);

// Part `index`, from 0, of the model to which NAME-00002-of-00003.gguf belongs. Empty for a file
// that is named otherwise.
std::optional<std::filesystem::path> part_of(const std::filesystem::path& file, int index);

// The file that stands for the model: `file` itself, or the first of its parts.
inline std::filesystem::path first_part(const std::filesystem::path& file) {
  return part_of(file, 0).value_or(file);
}

// Whether, by its name, a file in a folder or a repository is a model or a part of one. Vision
// projectors, importance matrices and drafters are published beside models.
bool is_model_name(const std::filesystem::path& file);

// The one model among the files of a folder, if there is any. Several are a ModelError.
std::optional<std::filesystem::path> only_model(std::span<const std::filesystem::path> files);

}  // namespace warpfuse::gguf
