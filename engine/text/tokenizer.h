// A BPE tokenizer driven by tokenizer.json.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/byte_range.h"

namespace warpfuse {

class Decoder;
struct AddedToken;
struct TokenizerFile;

struct EncodeOptions {
  bool add_special_tokens = true;  // run the post-processor
  // No special token is matched that overlaps one of these: there its text stays text.
  std::span<const ByteRange> plain_ranges;
  bool split_added_tokens = false;  // in those ranges, even the ones that are not special
};

// Immutable, and safe to use from many threads.
class Tokenizer {
 public:
  // Takes the tokens that tokenizer_config.json and its kin add, if they lie beside the file.
  // Throws ModelError.
  explicit Tokenizer(const std::filesystem::path& tokenizer_json)
      : Tokenizer(tokenizer_json, tokenizer_json.parent_path()) {}
  // Or from another folder.
  Tokenizer(const std::filesystem::path& tokenizer_json, const std::filesystem::path& settings);
  explicit Tokenizer(const TokenizerFile& file);
  ~Tokenizer();

  // Throws std::invalid_argument unless `text` is UTF-8 and holds every plain range, and if a
  // component grows it too much or gives up on it.
  std::vector<int32_t> encode(std::string_view text, const EncodeOptions& options = {}) const;

  // Always valid UTF-8. An id without a token, such as an embedding's padding, gives no text.
  std::string decode(std::span<const int32_t> ids, bool skip_special_tokens = true) const;

  const Decoder& decoder() const;
  std::span<const AddedToken> added_tokens() const;
  // The one that those files name.
  std::optional<int32_t> eos_token() const;

 private:
  struct Pipeline;
  std::unique_ptr<const Pipeline> pipeline_;
};

}  // namespace warpfuse
