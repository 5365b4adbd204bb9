// Parsing tokenizer.json, nearly all of which is its two tables.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"

namespace warpfuse {

// Entries are judged later, once it is known that the model is one that has such tables.
struct TokenizerFile {
  struct Token {
    std::string text;
    std::optional<uint64_t> id;  // empty if malformed
  };
  struct Pair {
    std::string left, right;
  };

  // Throws ModelError.
  static TokenizerFile read(const std::filesystem::path& path);

  Json json;  // with "model.vocab" and "model.merges" emptied into the two below
  std::vector<Token> vocab;
  std::vector<std::optional<Pair>> merges;  // empty if malformed
};

}  // namespace warpfuse
