#include "text/nfc.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/utf8.h"
#include "text/nfc_tables.h"

namespace warpfuse {
namespace {

struct Character {
  char32_t code;
  uint8_t combining_class;
};

const NfcCharacter* find_row(char32_t code) {
  const auto rows = nfc_characters();
  if (code < rows.front().code) return nullptr;
  const auto row = std::ranges::lower_bound(rows, code, {}, &NfcCharacter::code);
  return row != rows.end() && row->code == code ? &*row : nullptr;
}

std::optional<char32_t> compose_hangul(char32_t first, char32_t second) {
  constexpr char32_t kInitials = 19, kFirstInitial = 0x1100;
  constexpr char32_t kVowels = 21, kFirstVowel = 0x1161;
  constexpr char32_t kFinals = 28, kNoFinal = 0x11A7;
  constexpr char32_t kFirstSyllable = 0xAC00;

  // Below its block, an index wraps around to a large number.
  const char32_t initial = first - kFirstInitial, vowel = second - kFirstVowel;
  if (initial < kInitials && vowel < kVowels) {
    return kFirstSyllable + (initial * kVowels + vowel) * kFinals;
  }
  const char32_t syllable = first - kFirstSyllable, final = second - kNoFinal;
  const bool lacks_final = syllable < kInitials * kVowels * kFinals && syllable % kFinals == 0;
  if (lacks_final && final > 0 && final < kFinals) return first + final;
  return std::nullopt;
}

std::optional<char32_t> compose_pair(char32_t first, char32_t second) {
  const auto parts = [](const NfcComposition& row) { return std::pair(row.first, row.second); };
  const auto found =
      std::ranges::equal_range(nfc_compositions(), std::pair(first, second), {}, parts);
  return found.empty() ? compose_hangul(first, second) : found.front().composite;
}

void decompose(std::string_view text, std::vector<Character>& characters) {
  utf8::for_each_character(text, [&](std::string_view character) {
    const char32_t code = utf8::code_of(character);
    const NfcCharacter* row = find_row(code);
    if (row == nullptr) return characters.push_back({code, 0});
    for (const char32_t part : row->decomposition) {
      if (part == 0) break;
      const NfcCharacter* part_row = part == code ? row : find_row(part);
      characters.push_back({part, part_row != nullptr ? part_row->combining_class : uint8_t{0}});
    }
  });
}

void sort_marks(std::vector<Character>& characters) {
  const auto is_mark = [](Character character) { return character.combining_class != 0; };
  for (auto end = characters.begin(); end != characters.end();) {
    const auto begin = std::find_if(end, characters.end(), is_mark);
    end = std::find_if_not(begin, characters.end(), is_mark);
    if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, &Character::combining_class);
  }
}

void compose(std::vector<Character>& characters) {
  Character* starter = nullptr;
  size_t kept = 0;
  for (const Character next : characters) {
    if (starter != nullptr) {
      const Character& last = characters[kept - 1];
      const bool blocked = &last != starter && last.combining_class >= next.combining_class;
      if (const auto composite = blocked ? std::nullopt : compose_pair(starter->code, next.code)) {
        starter->code = *composite;
        continue;
      }
    }
    if (next.combining_class == 0) starter = &characters[kept];
    characters[kept++] = next;
  }
  characters.resize(kept);
}

// A cluster is a character and those that join it. Each one normalises on its own.
size_t end_of_cluster(std::string_view text, size_t begin) {
  size_t end = begin + utf8::size_from_lead(text[begin]);
  while (end < text.size()) {
    const std::string_view character = utf8::character_at(text, end);
    const NfcCharacter* row = find_row(utf8::code_of(character));
    if (row == nullptr || !row->joins_previous) break;
    end += character.size();
  }
  return end;
}

}  // namespace

MarkedText to_nfc(const MarkedText& text) {
  MarkedText result;
  std::vector<Character> characters;
  std::string composed;
  size_t copied = 0;
  for (ByteRange cluster; cluster.end < text.bytes.size();) {
    cluster = {cluster.end, end_of_cluster(text.bytes, cluster.end)};
    if (cluster.size() == 1) continue;  // ASCII

    characters.clear();
    decompose(cluster.of(text.bytes), characters);
    sort_marks(characters);
    compose(characters);
    composed.clear();
    for (const Character character : characters) utf8::append(composed, character.code);
    if (composed == cluster.of(text.bytes)) continue;

    result.append(text, {copied, cluster.begin});
    result.append_in_place_of(text, cluster, composed);
    copied = cluster.end;
  }
  result.append(text, {copied, text.bytes.size()});
  return result;
}

}  // namespace warpfuse
