// A GGUF file in place of the files of a checkpoint's folder. Every error is a ModelError.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "checkpoint/checkpoint.h"
#include "text/tokenizer.h"

namespace warpfuse::gguf {

// Each takes the first part of a split model.
Checkpoint open_model(const std::filesystem::path& path);
// Null if it has none.
std::shared_ptr<const Tokenizer> read_tokenizer(const std::filesystem::path& path);
// JSON: a list of two objects, with the chat templates by name and tokens such as "bos_token".
std::string read_chat_settings(const std::filesystem::path& path);

}  // namespace warpfuse::gguf
