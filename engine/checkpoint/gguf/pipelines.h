// What a GGUF file only names of its tokenizer, spelled out as in the model's tokenizer.json.
#pragma once

#include <nlohmann/json.hpp>

#include "checkpoint/gguf/tokens.h"

namespace warpfuse::gguf {

// All of a tokenizer.json but its tokens and merges. Throws ModelError for a kind of tokenizer, or
// a pre-tokenizer, that is not known.
nlohmann::json describe_pipeline(const Tokens& tokens);

}  // namespace warpfuse::gguf
