// A GGUF file's tokenizer as the tokenizer.json that it was made from.
#pragma once

#include "checkpoint/gguf/tokens.h"
#include "text/tokenizer_file.h"

namespace warpfuse::gguf {

// Throws ModelError.
TokenizerFile as_tokenizer_file(const Tokens& tokens);

}  // namespace warpfuse::gguf
