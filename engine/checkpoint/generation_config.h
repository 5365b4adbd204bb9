// A model's own end tokens and sampling defaults.
#pragma once

#include <filesystem>

#include "checkpoint/checkpoint.h"
#include "core/json.h"

namespace warpfuse {

// Reads the folder's generation_config.json, or `config` where there is none.
GenerationDefaults read_generation_defaults(const std::filesystem::path& folder, const Json& config,
                                            int vocab_size);

// The same from the contents of such a file.
GenerationDefaults read_generation_defaults(const Json& settings, const Json& config,
                                            int vocab_size);

}  // namespace warpfuse
