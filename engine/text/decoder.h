// The "decoder" of tokenizer.json, worked out at load into the bytes of every token.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "text/added_tokens.h"
#include "text/vocabulary.h"

namespace warpfuse {

class Decoder {
 public:
  // What is left to do once the bytes of the tokens are joined.
  struct JoinedRules {
    std::string strip_character;     // removed from the start of the text...
    int strip_count = 0;             // ...up to this many times
    bool replace_each_byte = false;  // U+FFFD for each byte of a broken character, not one for all
  };

  // Throws ModelError, or std::invalid_argument if a token grows too much.
  Decoder(const Json& decoder, const Vocabulary& vocabulary, std::span<const AddedToken> added);

  // Not always whole characters. Some decoders treat the `first` token of a text differently.
  // Empty for an id without a token, and for a special one if `skip_special`.
  std::optional<std::string_view> bytes_of(int32_t id, bool first, bool skip_special) const;

  const JoinedRules& joined_rules() const { return joined_rules_; }

 private:
  enum class Kind : uint8_t { kAbsent, kOrdinary, kSpecial };

  void apply(std::span<const Json> steps);
  void apply_replacements(std::span<const Json> steps);
  void apply_metaspace(const Json& step);
  template <class Change>
  void change_each_token(const Change& change);

  // Indexed by id.
  std::vector<Kind> kinds_;
  std::vector<std::string> bytes_;
  std::vector<std::string> first_bytes_;  // empty if the first token is like any other
  JoinedRules joined_rules_;
};

}  // namespace warpfuse
