// The tokens that a tokenizer's files add to its vocabulary, gathered as transformers gathers them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace warpfuse {

// One mention of an added token.
struct TokenEntry {
  std::string content;
  Json place;            // if it is an object, it may hold flags
  bool special = false;  // whatever those say

  bool flag(std::string_view name, bool fallback) const {
    return place.is_object() ? place[name].value_or(fallback) : fallback;
  }
};

struct TokenEntries {
  std::vector<TokenEntry> entries;  // in the order in which they take ids
  std::string eos_token;            // empty if none is named
};

// `added_tokens` is the list in tokenizer.json. Both throw ModelError.
TokenEntries read_token_entries(const Json& added_tokens);
// With what the tokenizer_config.json, special_tokens_map.json and added_tokens.json in `folder`
// add.
TokenEntries read_token_entries(const Json& added_tokens, const std::filesystem::path& folder);

}  // namespace warpfuse
