#include "mutator.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/utf8.h"
#include "input.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace warpfuse::fuzz {
namespace {

// clang-format off
constexpr std::array kEdgeNumbers = {
    "0", "1", "-1", "2", "3", "4", "8", "32", "64", "127", "128", "256", "512", "65536", "8388608",
    "8388609", "2147483647", "2147483648", "-2147483648", "4294967296", "9007199254740991",
    "18446744073709551615", "0.5", "-0.0", "1.0", "1.2e-38", "3.4e38", "1e-320", "1e308", "1e999",
    "NaN", "Infinity", "-Infinity"};
constexpr std::array kEdgeValues = {
    "null", "true", "false", "[]", "{}", "[[]]", "0", R"("")", R"(" ")", R"("\u0000")", R"("..")",
    R"("\ud83d\ude00")", R"("\u0301")", R"("\n")"};
// For the inside of a string: the syntax of patterns and paths, and characters that NFC changes.
constexpr std::array kFragments = {
    "(", ")", "(a|b)", "(?:.*)", "(?=", "(?<!a)", "[", "[^", "]", "|", "*", "+", "?", "{2,}", "^",
    "$", ".", R"(\\)", R"(\\s)", R"(\\p{)", R"(\\x)", R"(\\u)", "}", "/", "../", " ", "a", "b",
    "<s>", R"(\u2581)", R"(\u0301)", R"(\u0958)", R"(\n)"};
// clang-format on

// Offsets of one value in a text. `member` is where its key starts, or else `begin`.
struct Place {
  size_t member, begin, end;
};

// Finds the values within the top level, and makes what it can of broken JSON.
std::vector<Place> find_places(std::string_view text) {
  constexpr size_t kNone = std::string_view::npos;
  std::vector<Place> places, open;
  size_t key = kNone;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    const char first = text[begin];
    end = begin + 1;
    if (first == ',' || first == ':' || first == ' ') continue;
    if (first == '{' || first == '[') {
      open.push_back({std::min(key, begin), begin, begin});
    } else if (first == '}' || first == ']') {
      if (open.size() > 1) places.push_back({open.back().member, open.back().begin, end});
      if (!open.empty()) open.pop_back();
    } else {
      while (first == '"' && end < text.size() && text[end] != '"') end += 1 + (text[end] == '\\');
      end = std::min(first == '"' ? end + 1 : text.find_first_of(",]}", end), text.size());
      if (text.substr(end).starts_with(':')) {
        key = begin;
        continue;
      }
      places.push_back({std::min(key, begin), begin, end});
    }
    key = kNone;
  }
  return places;
}

// libFuzzer's own mutations, which draw on the constants that the parser has compared against.
std::string mutate_bytes(std::string_view bytes) {
  std::string changed(bytes);
  changed.resize(bytes.size() + 32);
  auto* data = reinterpret_cast<uint8_t*>(changed.data());
  changed.resize(LLVMFuzzerMutate(data, bytes.size(), changed.size()));
  return changed;
}

// Drops the bytes that cannot stand in a JSON string.
std::string keep_string_valid(std::string_view bytes) {
  std::string kept;
  while (!bytes.empty()) {
    const std::string_view next =
        bytes.substr(0, std::max<size_t>(utf8::size_from_lead(bytes[0]), 1));
    const bool is_valid = utf8::valid_size(next) == next.size();
    if (is_valid && next != "\"" && static_cast<uint8_t>(next[0]) >= ' ') kept += next;
    bytes.remove_prefix(is_valid ? next.size() : 1);
  }
  return kept;
}

}  // namespace

Mutator::Mutator(const std::vector<std::string>& seeds) {
  for (std::string_view seed : seeds) {
    while (!seed.empty()) {
      const std::string text(take_section(seed));
      if (!text.starts_with('{')) continue;
      for (const auto [member, begin, end] : find_places(text)) {
        vocabulary_.push_back(
            {text.substr(member, begin - member), text.substr(begin, end - begin)});
      }
    }
  }
}

std::string Mutator::mutate(std::string_view input, uint32_t seed) {
  random_.seed(seed);
  if (input.empty() || below(16) == 0) return mutate_bytes(input);

  // A section is chosen in proportion to its size.
  const size_t inside = below(input.size());
  const size_t begin = input.substr(0, inside).rfind(kSeparator) + 1;
  const size_t size = std::min(input.find(kSeparator, inside), input.size()) - begin;
  const std::string section(input.substr(begin, size));
  const bool as_json = !vocabulary_.empty() && section.ends_with('}') && below(16) != 0;
  return std::string(input).replace(begin, size,
                                    as_json ? mutate_json(section) : mutate_bytes(section));
}

std::string Mutator::mutate_json(std::string text) {
  const std::vector<Place> places = find_places(text);
  if (places.empty()) return mutate_bytes(text);
  const auto [member, begin, end] = places[below(places.size())];
  const std::string key = text.substr(member, begin - member);
  const std::string value = text.substr(begin, end - begin);
  const Member& other = vocabulary_[below(vocabulary_.size())];
  switch (below(8)) {
    case 0:  // removed, with a comma
      if (end < text.size() && text[end] == ',') return text.erase(member, end + 1 - member);
      return member > 0 && text[member - 1] == ',' ? text.erase(member - 1, end + 1 - member)
                                                   : text.erase(member, end - member);
    case 1:  // repeated, which in a list compounds
      for (size_t copies = key.empty() ? 1 + below(16) : 1; copies > 0; --copies) {
        text.insert(end, ',' + key + value);
      }
      return text;
    case 2:  // followed by a member of a seed
      if (key.empty()) return text.insert(end, ',' + other.value);
      return text.insert(end, ',' + (other.key.empty() ? key : other.key) + other.value);
    default:
      return text.replace(begin, end - begin, new_value(key, value));
  }
}

std::string Mutator::new_value(std::string_view key, std::string_view old) {
  const size_t choice = below(8);
  if (choice == 0) return kEdgeValues[below(kEdgeValues.size())];
  if (old == "true" || old == "false") return old == "true" ? "false" : "true";
  if (choice > 2 && old.size() > 1 && old.front() == '"') {
    std::string inside(old.substr(1, old.size() - 2));
    if (choice > 5) {
      inside = mutate_bytes(inside);
    } else {
      const size_t offset = below(inside.size() + 1);
      inside.replace(offset, below(2), kFragments[below(kFragments.size())]);
    }
    return '"' + keep_string_valid(inside) + '"';
  }
  if (choice > 2 && old.front() != '{' && old.front() != '[') {
    if (choice > 4) return kEdgeNumbers[below(kEdgeNumbers.size())];
    const auto number = static_cast<int32_t>(std::strtoll(std::string(old).c_str(), nullptr, 10));
    return std::to_string(choice == 3 ? number + static_cast<int64_t>(below(9)) - 4
                                      : number * static_cast<int64_t>(1 + below(8)) / 2);
  }
  // What a seed has under the same key, if any has it.
  const size_t start = below(vocabulary_.size());
  for (size_t step = 0; step < vocabulary_.size(); ++step) {
    const Member& member = vocabulary_[(start + step) % vocabulary_.size()];
    if (member.key == key && member.value != old) return member.value;
  }
  return vocabulary_[start].value;
}

}  // namespace warpfuse::fuzz
