// The strings and regular expressions that a tokenizer searches for, matched by PCRE2.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "core/json.h"
#include "core/utf8.h"
#include "text/byte_range.h"

namespace warpfuse {

// The inside of a character class: what the reference takes for a character of a word.
inline constexpr std::string_view kWordCharacters = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_C})";

// Cheap to copy and safe to share between threads. Every text must be valid UTF-8.
class Pattern {
 public:
  static Pattern literal(std::string_view text);
  // In PCRE2's syntax.
  static Pattern regex(std::string_view expression);
  // {"String": ...} or {"Regex": ...}, the latter in Oniguruma's syntax. Throws ModelError.
  static Pattern read(const Json& pattern);

  // The first match that starts at or after `offset`.
  std::optional<ByteRange> find(std::string_view text, size_t offset = 0) const;

  // Calls `visit(range, is_match)` on the matches and the gaps between them, in order.
  template <class Visit>
  void partition(std::string_view text, const Visit& visit) const {
    std::optional<size_t> last_end;
    size_t offset = 0;
    while (const auto match = find(text, offset)) {
      // An empty match counts only where no other has just ended.
      if (match->end == last_end) {
        if (offset == text.size()) break;
        offset += utf8::size_from_lead(text[offset]);
        continue;
      }
      if (const ByteRange gap{last_end.value_or(0), match->begin}; !gap.empty()) visit(gap, false);
      visit(*match, true);
      last_end = offset = match->end;
    }
    if (const ByteRange gap{last_end.value_or(0), text.size()}; !gap.empty()) visit(gap, false);
  }

 private:
  struct Compiled;
  explicit Pattern(std::shared_ptr<const Compiled> compiled) : compiled_(std::move(compiled)) {}

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace warpfuse
