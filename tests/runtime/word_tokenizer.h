// A tokenizer in the style of Llama 2, with a token for each byte and for two words.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iomanip>
#include <memory>

#include "core/error.h"
#include "text/tokenizer.h"

namespace warpfuse {

namespace word_tokens {

constexpr int32_t byte(int value) { return value; }
inline constexpr int32_t kHello = 256;
inline constexpr int32_t kWorld = 257;
inline constexpr int32_t kEos = 258;

}  // namespace word_tokens

inline std::shared_ptr<const Tokenizer> word_tokenizer() {
  std::string bytes;
  for (int value = 0; value < 256; ++value) {
    bytes += concat("\"<0x", std::hex, std::uppercase, std::setfill('0'), std::setw(2), value,
                    ">\": ", std::dec, value, ", ");
  }
  const auto file = std::filesystem::temp_directory_path() / concat("words-", getpid(), ".json");
  std::ofstream(file) << R"({
    "added_tokens": [{"id": 258, "content": "</s>", "special": true, "normalized": false,
                      "single_word": false, "lstrip": false, "rstrip": false}],
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
      {"type": "ByteFallback"},
      {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {)"
                      << bytes << R"("▁hello": 256, "▁world": 257, "</s>": 258}}})";
  auto tokenizer = std::make_shared<const Tokenizer>(file);
  std::filesystem::remove(file);
  return tokenizer;
}

}  // namespace warpfuse
