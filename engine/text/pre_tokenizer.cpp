#include "text/pre_tokenizer.h"

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "core/utf8.h"
#include "text/byte_tokens.h"
#include "text/components.h"
#include "text/pattern.h"

namespace warpfuse {
namespace {

// GPT-2's rule, which ByteLevel implies and the file does not spell out.
constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+)"
    R"(|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+)";

// What becomes of a match.
enum class Behavior : uint8_t {
  kRemoved,
  kIsolated,
  kMergedWithPrevious,
  kMergedWithNext,
  kContiguous
};

Behavior read_behavior(const Json& behavior) {
  const auto name = behavior.value_or<std::string>("Isolated");
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  refuse(behavior, "Removed, Isolated, MergedWithPrevious, MergedWithNext or Contiguous");
}

bool joins(Behavior behavior, bool left_is_match, bool right_is_match) {
  return (behavior == Behavior::kMergedWithPrevious && !left_is_match && right_is_match) ||
         (behavior == Behavior::kMergedWithNext && left_is_match && !right_is_match) ||
         (behavior == Behavior::kContiguous && left_is_match == right_is_match);
}

PreTokenizer::Step split_on(Pattern pattern, Behavior behavior, bool invert = false) {
  return
      [pattern = std::move(pattern), behavior, invert](Words& words, const GrowthLimit& /*limit*/) {
        std::vector<ByteRange> parts;
        for (const ByteRange word : words.ranges) {
          std::optional<bool> left_is_match;
          pattern.partition(word.of(words.text), [&](ByteRange part, bool found) {
            const bool is_match = found != invert;
            if (left_is_match && joins(behavior, *left_is_match, is_match)) {
              parts.back().end = word.begin + part.end;
            } else if (behavior != Behavior::kRemoved || !is_match) {
              parts.push_back({word.begin + part.begin, word.begin + part.end});
            }
            left_is_match = is_match;
          });
        }
        std::erase_if(parts, [](ByteRange part) { return part.empty(); });
        words.ranges = std::move(parts);
      };
}

// `write(word, opens_input, out)` appends the new spelling of one word.
template <class Write>
PreTokenizer::Step rewrite_words(Write write) {
  return [write = std::move(write)](Words& words, const GrowthLimit& limit) {
    words.opens_input &= !words.ranges.empty() && words.ranges.front().begin == 0;
    std::string text;
    text.reserve(words.text.size());
    for (ByteRange& word : words.ranges) {
      const size_t begin = text.size();
      write(word.of(words.text), words.opens_input && begin == 0, text);
      limit.check(text.size());
      word = {begin, text.size()};
    }
    words.text = std::move(text);
  };
}

PreTokenizer::Step ensure_prefix(std::string prefix, bool every_word) {
  return rewrite_words([prefix = std::move(prefix), every_word](
                           std::string_view word, bool opens_input, std::string& out) {
    if ((every_word || opens_input) && !word.starts_with(prefix)) out += prefix;
    out += word;
  });
}

PreTokenizer::Step respell_bytes(std::array<std::string, 256> spellings) {
  return rewrite_words([spellings = std::move(spellings)](std::string_view word,
                                                          bool /*opens_input*/, std::string& out) {
    for (const char byte : word) out += spellings[static_cast<uint8_t>(byte)];
  });
}

PreTokenizer::Step read_splitter(const Json& step) {
  const std::string type = type_of(step);
  if (type == "Split") {
    return split_on(Pattern::read(step["pattern"]), read_behavior(step["behavior"]),
                    step["invert"].value_or(false));
  }
  if (type == "Digits") {
    const bool individual = step["individual_digits"].value_or(false);
    return split_on(Pattern::regex(R"(\p{N})"),
                    individual ? Behavior::kIsolated : Behavior::kContiguous);
  }
  if (type == "Punctuation") {
    return split_on(Pattern::regex(R"([\p{P}$+<=>^`|~])"), read_behavior(step["behavior"]));
  }
  if (type == "WhitespaceSplit") {
    return split_on(Pattern::regex(R"(\p{White_Space}+)"), Behavior::kRemoved);
  }
  if (type == "Whitespace") {
    const std::string word_or_symbols =
        concat("[", kWordCharacters, "]+|[^", kWordCharacters, R"(\p{White_Space}]+)");
    return split_on(Pattern::regex(word_or_symbols), Behavior::kRemoved, /*invert=*/true);
  }
  refuse(step["type"],
         "ByteLevel, Metaspace, Split, Digits, Punctuation, Whitespace or WhitespaceSplit");
}

}  // namespace

PreTokenizer::PreTokenizer(const Json& pre_tokenizer) {
  for (const Json& step : steps_of(pre_tokenizer, "pretokenizers")) {
    if (type_of(step) == "ByteLevel") {
      add_byte_level(step);
    } else if (type_of(step) == "Metaspace") {
      add_metaspace(step);
    } else {
      steps_.push_back(read_splitter(step));
    }
  }
}

void PreTokenizer::add_byte_level(const Json& step) {
  if (step["add_prefix_space"].as<bool>()) {
    steps_.push_back(ensure_prefix(" ", /*every_word=*/true));
  }
  if (step["use_regex"].value_or(true)) {
    steps_.push_back(split_on(Pattern::regex(kByteLevelPattern), Behavior::kIsolated));
  }
  std::array<std::string, 256> spellings;
  for (size_t byte = 0; byte < spellings.size(); ++byte) {
    utf8::append(spellings[byte], kByteLevelAlphabet[byte]);
  }
  steps_.push_back(respell_bytes(std::move(spellings)));
}

void PreTokenizer::add_metaspace(const Json& step) {
  const Metaspace metaspace(step);
  std::array<std::string, 256> spellings;
  for (size_t byte = 0; byte < spellings.size(); ++byte) spellings[byte] = static_cast<char>(byte);
  spellings[' '] = metaspace.marker;
  steps_.push_back(respell_bytes(std::move(spellings)));

  if (metaspace.prepend != Metaspace::Prepend::kNever) {
    const bool every_word = metaspace.prepend == Metaspace::Prepend::kAlways;
    steps_.push_back(ensure_prefix(metaspace.marker, every_word));
  }
  if (step["split"].value_or(true)) {
    steps_.push_back(split_on(Pattern::literal(metaspace.marker), Behavior::kMergedWithNext));
  }
}

Words PreTokenizer::split(std::string_view text, bool opens_input) const {
  Words words{.text = std::string(text), .ranges = {{0, text.size()}}, .opens_input = opens_input};
  const GrowthLimit limit("pre_tokenizer", text.size());
  for (const Step& step : steps_) step(words, limit);
  return words;
}

}  // namespace warpfuse
