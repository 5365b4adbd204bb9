// The list of tokens in a GGUF file, and the roles that its keys give them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/file.h"

namespace warpfuse::gguf {

// As the format numbers them.
enum class TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// Every error is a ModelError.
struct Tokens {
  explicit Tokens(const File& stored);

  // Under "tokenizer.ggml.".
  Value operator[](std::string_view key) const;
  int size() const { return static_cast<int>(texts.size()); }
  // Whether the text is cut at this token before anything is merged.
  bool is_added(int id) const;
  // Of a role such as "bos". One past the list counts as none, as it does in llama.cpp.
  std::optional<int> id_of(std::string_view role) const;
  // Those that end a reply, the file's own end token first.
  std::vector<int> ends() const;

  const File& file;
  std::string_view model;               // such as "gpt2"
  std::vector<std::string_view> texts;  // empty if the file has no tokenizer
  std::vector<TokenType> types;
};

}  // namespace warpfuse::gguf
