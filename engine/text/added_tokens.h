// Added tokens, which are cut out of the text before BPE sees it.
#pragma once

#include <bitset>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "text/marked_text.h"
#include "text/normalizer.h"
#include "text/token_entries.h"
#include "text/vocabulary.h"

namespace warpfuse {

struct AddedToken {
  std::string content;
  std::string text;  // after the normalizer, if `normalized`
  int32_t id = kNoToken;
  bool special = false;      // hidden on decode, and never matched in a plain range
  bool normalized = false;   // matched after the normalizer has run, not before
  bool single_word = false;  // never matched against a letter or digit
  bool lstrip = false;       // swallows the whitespace before it
  bool rstrip = false;       // swallows the whitespace after it
};

// Throws ModelError, and what the normalizer throws.
std::vector<AddedToken> read_added_tokens(std::span<const TokenEntry> entries,
                                          const Vocabulary& vocabulary,
                                          const Normalizer& normalizer);

struct TextSegment {
  ByteRange range;        // never empty
  int32_t id = kNoToken;  // kNoToken for the text between added tokens
};

// Finds the leftmost added token, the longest among those, and so on through the text.
class AddedTokenMatcher {
 public:
  // Takes the tokens that are, or are not, `normalized`.
  AddedTokenMatcher(std::span<const AddedToken> tokens, bool normalized);

  std::vector<TextSegment> split(const MarkedText& text) const;

 private:
  const AddedToken* longest_at(const MarkedText& text, size_t offset) const;

  std::vector<AddedToken> tokens_;  // sorted by text
  std::bitset<256> first_bytes_;
};

}  // namespace warpfuse
