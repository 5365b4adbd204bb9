#include "text/added_tokens.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "core/utf8.h"
#include "text/pattern.h"

namespace warpfuse {
namespace {

// A search may read this far ahead from every byte of a text.
constexpr size_t kLongestAddedToken = 1024;

bool is_space(std::string_view character) {
  static const Pattern kSpace = Pattern::regex(R"(\p{White_Space})");
  return kSpace.find(character).has_value();
}

bool is_in_word(std::string_view character) {
  static const Pattern kWord = Pattern::regex(concat("[", kWordCharacters, "]"));
  return kWord.find(character).has_value();
}

bool touches_word(std::string_view text, ByteRange range) {
  return (range.begin > 0 && is_in_word(utf8::character_before(text, range.begin))) ||
         (range.end < text.size() && is_in_word(utf8::character_at(text, range.end)));
}

// `taken` is where the previous token ended, with all the whitespace that it swallowed.
// `spaces_end` is the furthest that any token has swallowed, so that no run is read twice.
ByteRange swallow_spaces(const AddedToken& token, std::string_view text, ByteRange range,
                         size_t taken, size_t spaces_end) {
  if (token.lstrip) {
    range.begin = std::max(range.begin, taken);
    while (range.begin > taken && is_space(utf8::character_before(text, range.begin))) {
      range.begin -= utf8::character_before(text, range.begin).size();
    }
  }
  if (token.rstrip) {
    range.end = std::max(range.end, spaces_end);
    while (range.end < text.size() && is_space(utf8::character_at(text, range.end))) {
      range.end += utf8::character_at(text, range.end).size();
    }
  }
  return range;
}

// The bytes that must not become part of `token`.
size_t count_plain(const AddedToken& token, const MarkedText& text, ByteRange range) {
  const uint8_t plain = token.special ? MarkedText::kPlain : MarkedText::kLiteral;
  return std::ranges::count_if(text.marks_of(range),
                               [&](uint8_t mark) { return (mark & plain) != 0; });
}

}  // namespace

// The reference ignores each entry's "id". A token keeps its id in the vocabulary or takes the
// next free one, and a later entry for the same text replaces an earlier one.
std::vector<AddedToken> read_added_tokens(std::span<const TokenEntry> entries,
                                          const Vocabulary& vocabulary,
                                          const Normalizer& normalizer) {
  std::map<std::string, AddedToken> by_content;
  int32_t next_id = vocabulary.count();
  for (const TokenEntry& entry : entries) {
    const std::string& content = entry.content;
    if (content.empty()) continue;
    AddedToken& token = by_content[content];
    if (token.id == kNoToken) token.id = vocabulary.find(content);
    if (token.id == kNoToken) token.id = next_id++;
    token.special |= entry.special || entry.flag("special", false);
    token.normalized = entry.flag("normalized", !token.special);
    token.single_word = entry.flag("single_word", false);
    token.lstrip = entry.flag("lstrip", false);
    token.rstrip = entry.flag("rstrip", false);
    const MarkedText unmarked{content, std::vector<uint8_t>(content.size())};
    token.content = content;
    token.text = token.normalized ? normalizer.normalize(unmarked).bytes : content;
    if (token.text.size() > kLongestAddedToken) {
      const Json place = entry.place.is_object() ? entry.place["content"] : entry.place;
      place.reject("which gives a token of ", token.text.size(), " bytes, but at most ",
                   kLongestAddedToken, " are matched; correct the file");
    }
  }
  std::vector<AddedToken> tokens;
  tokens.reserve(by_content.size());
  for (auto& [content, token] : by_content) tokens.push_back(std::move(token));
  return tokens;
}

AddedTokenMatcher::AddedTokenMatcher(std::span<const AddedToken> tokens, bool normalized) {
  for (const AddedToken& token : tokens) {
    if (token.normalized != normalized || token.text.empty()) continue;
    tokens_.push_back(token);
    first_bytes_.set(static_cast<uint8_t>(token.text.front()));
  }
  std::ranges::stable_sort(tokens_, {}, &AddedToken::text);
}

// A token that lies only partly in a plain range is no candidate at all: otherwise plain
// text could hide a real token that follows it.
const AddedToken* AddedTokenMatcher::longest_at(const MarkedText& text, size_t offset) const {
  const AddedToken* longest = nullptr;
  std::span<const AddedToken> candidates = tokens_;  // those that start with the bytes seen so far
  for (size_t seen = 0; !candidates.empty() && offset + seen < text.bytes.size(); ++seen) {
    const auto next_byte = [&](const AddedToken& token) {
      return seen < token.text.size() ? static_cast<uint8_t>(token.text[seen]) : -1;
    };
    const int byte = static_cast<uint8_t>(text.bytes[offset + seen]);
    candidates = std::ranges::equal_range(candidates, byte, {}, next_byte);
    if (candidates.empty() || candidates.front().text.size() != seen + 1) continue;

    const AddedToken& token = candidates.front();
    const size_t plain = count_plain(token, text, {offset, offset + token.text.size()});
    if (plain == 0 || plain == token.text.size()) longest = &token;
  }
  return longest;
}

std::vector<TextSegment> AddedTokenMatcher::split(const MarkedText& text) const {
  std::vector<TextSegment> segments;
  const auto add = [&](ByteRange range, int32_t id) {
    if (!range.empty()) segments.push_back({range, id});
  };
  size_t taken = 0;
  size_t spaces_end = 0;
  for (size_t offset = 0; offset < text.bytes.size();) {
    const bool may_start = first_bytes_[static_cast<uint8_t>(text.bytes[offset])];
    const AddedToken* token = may_start ? longest_at(text, offset) : nullptr;
    if (token == nullptr) {
      ++offset;
      continue;
    }
    const ByteRange match{offset, offset + token->text.size()};
    offset = match.end;
    if (count_plain(*token, text, match) > 0) continue;
    if (token->single_word && touches_word(text.bytes, match)) continue;

    const ByteRange swallowed = swallow_spaces(*token, text.bytes, match, taken, spaces_end);
    add({taken, swallowed.begin}, kNoToken);
    add(swallowed, token->id);
    taken = swallowed.end;
    spaces_end = std::max(spaces_end, taken);
  }
  add({taken, text.bytes.size()}, kNoToken);
  return segments;
}

}  // namespace warpfuse
