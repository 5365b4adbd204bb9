// Hand-written tokenizer.json files. tests/python compares larger ones with the reference.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "core/error.h"
#include "text/byte_tokens.h"
#include "text/tokenizer.h"

namespace warpfuse {

// Ids 0 to 255 are the byte tokens.
enum SmallToken : int32_t { kMarker = 256, kA, kAa, kAaaa, kMarkerA, kBos, kEos };

// Each field is JSON. As they stand, they are in the style of Mistral.
struct SmallFile {
  std::string added_tokens =
      R"([{"content": "<s>", "special": true}, {"content": "</s>", "special": true}])";
  std::string normalizer = "null";
  std::string pre_tokenizer =
      R"({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false})";
  std::string post_processor = "null";
  std::string decoder = R"({"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]})";
  std::string settings = R"("byte_fallback": true)";
  std::string tokens = R"("▁": 256, "a": 257, "aa": 258, "aaaa": 259, "▁a": 260)";
  std::string merges = R"(["a a", "aa aa", ["▁", "a"]])";

  std::string text() const {
    std::string bytes;
    for (int byte = 0; byte < 256; ++byte) {
      bytes += concat('"', fallback_token(static_cast<uint8_t>(byte)), "\": ", byte, ", ");
    }
    return concat(R"({"added_tokens": )", added_tokens, R"(, "normalizer": )", normalizer,
                  R"(, "pre_tokenizer": )", pre_tokenizer, R"(, "post_processor": )",
                  post_processor, R"(, "decoder": )", decoder, R"(, "model": {"merges": )", merges,
                  R"(, "vocab": {)", bytes, tokens, "}, ", settings, "}}");
  }
};

inline Tokenizer load_text(std::string_view contents) {
  struct Temporary {
    std::filesystem::path path;
    ~Temporary() { std::filesystem::remove(path); }
  };
  const Temporary file{std::filesystem::temp_directory_path() /
                       concat(getpid(), "-tokenizer.json")};
  std::ofstream(file.path, std::ios::binary) << contents;
  return Tokenizer(file.path);
}

inline Tokenizer load(const SmallFile& file = {}) { return load_text(file.text()); }

}  // namespace warpfuse
