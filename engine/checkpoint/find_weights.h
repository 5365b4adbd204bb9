// Which file of a folder holds the weights.
#pragma once

#include <filesystem>
#include <optional>

#include "core/json.h"

namespace warpfuse {

// The GGUF file that `model` means, if it means one: itself or its first part, or the only one in a
// folder without safetensors. Several in such a folder are a ModelError that lists them.
std::optional<std::filesystem::path> find_gguf(const std::filesystem::path& model);

// The shard index or .safetensors file that `model` means, which is the one that transformers would
// load. Without one, a ModelError says what is there instead.
std::filesystem::path find_weights(const std::filesystem::path& model);

// Throws ModelError if `folder` has an adapter, which the weights beside it may or may not include.
void refuse_adapter(const std::filesystem::path& folder);

bool is_index(const std::filesystem::path& file);
bool is_shard(const std::filesystem::path& file);

// The relative path that `name` holds. Throws ModelError for one that leads out of its folder.
std::filesystem::path path_in_folder(const Json& name);

}  // namespace warpfuse
