// Which file of a folder holds the weights.
#pragma once

#include <filesystem>
#include <string_view>

namespace warpfuse {

inline constexpr std::string_view kIndexName = "model.safetensors.index.json";

// The shard index or .safetensors file that `model` means. Without one, a ModelError says what is
// there instead.
std::filesystem::path find_weights(const std::filesystem::path& model);

}  // namespace warpfuse
