// The regular expressions of tokenizer.json, which are written for Oniguruma.
#pragma once

#include <string>

#include "core/json.h"

namespace warpfuse {

// The same expression for PCRE2. Throws ModelError for what the two would read differently.
std::string translate_oniguruma(const Json& regex);

}  // namespace warpfuse
