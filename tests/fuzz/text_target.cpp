// Sections: choices, a stop string, and a text file. The text goes through one of three tokenizers
// that lose nothing, and comes back as a stream.
#include <algorithm>

#include "core/text_file.h"
#include "input.h"
#include "scratch_folder.h"
#include "targets.h"
#include "text/byte_tokens.h"
#include "text/detokenizer.h"
#include "text/nfc.h"
#include "text/stop_strings.h"

namespace warpfuse::fuzz {
namespace {

// Ids 0 to 255 are the bytes.
Tokenizer lossless_tokenizer(bool byte_level, std::string_view components) {
  std::string vocab = R"("aa":256,"aaaa":257,"ab":258,"aab":259,"a":260,"b":261)";
  if (byte_level) vocab.erase(vocab.find(R"(,"a")"));
  for (int byte = 0; byte < 256; ++byte) {
    std::string token = byte_level ? "" : fallback_token(byte);
    if (byte_level && (byte == '"' || byte == '\\')) token = "\\";
    if (byte_level) utf8::append(token, kByteLevelAlphabet[byte]);
    vocab += concat(",\"", token, "\":", byte);
  }
  return Tokenizer(write_scratch(
      "tokenizer.json",
      concat('{', components, R"(,"added_tokens":[{"content":"<s>","special":true},)",
             R"({"content":"<s>>","special":true},{"content":"cat","single_word":true}],)",
             R"("model":{"byte_fallback":true,"merges":["a a","a b","aa aa","a ab"],"vocab":{)",
             vocab, "}}}")));
}

enum Style : uint8_t { kGpt2, kQwen, kByteFallback, kStyles };

const Tokenizer& tokenizer_of(int style) {
  static const Tokenizer tokenizers[kStyles] = {
      lossless_tokenizer(true, R"("pre_tokenizer":{"type":"ByteLevel","add_prefix_space":false},)"
                               R"("decoder":{"type":"ByteLevel"})"),
      lossless_tokenizer(
          true,
          R"x("normalizer":{"type":"NFC"},"decoder":{"type":"ByteLevel"},"pre_tokenizer":{)x"
          R"x("type":"Sequence","pretokenizers":[{"type":"Split","pattern":{"Regex":)x"
          R"x("(?i:'s|'ll)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|\\s*[\\r\\n]+|\\s+(?!\\S)"}},)x"
          R"x({"type":"ByteLevel","add_prefix_space":false,"use_regex":false}]})x"),
      lossless_tokenizer(false,
                         R"("pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Digits"},)"
                         R"({"type":"Punctuation","behavior":"MergedWithNext"}]},)"
                         R"("decoder":{"type":"ByteFallback"})"),
  };
  return tokenizers[style];
}

std::string nfc_of(const std::string& text) {
  const MarkedText result = to_nfc({text, std::vector<uint8_t>(text.size())});
  require(result.marks.size() == result.bytes.size(), "each normalised byte has a mark");
  return result.bytes;
}

std::vector<int32_t> check_round_trip(int style, const std::string& text, Choices& choices) {
  const size_t begin = choices.below(text.size() + 1);
  const ByteRange plain{begin, begin + choices.below(text.size() + 1 - begin)};
  const Tokenizer& tokenizer = tokenizer_of(style);
  std::vector<int32_t> ids = tokenizer.encode(text, {.plain_ranges = {&plain, 1}});
  const std::string decoded = tokenizer.decode(ids, /*skip_special_tokens=*/false);
  if (style == kQwen) {
    // A special token ends a cluster, so the text may come back less composed than NFC is.
    const std::string normal = nfc_of(text);
    require(nfc_of(decoded) == normal, "a text comes back canonically equivalent");
    require(nfc_of(normal) == normal, "NFC changes nothing a second time");
  } else {
    require(decoded == text, "a text comes back unchanged");
  }
  return ids;
}

void check_stream(const Tokenizer& tokenizer, std::span<const int32_t> ids, std::string_view stop) {
  StopMatcher matcher({std::string(stop)});
  Detokenizer detokenizer(tokenizer, {});
  std::string sent;
  for (size_t index = 0; index <= ids.size(); ++index) {
    std::string piece, safe;
    index < ids.size() ? detokenizer.push(ids[index], piece) : detokenizer.finish(piece);
    matcher.push(piece, safe);
    require(is_utf8(safe), "each piece of a stream is whole characters");
    sent += safe;
  }
  matcher.finish(sent);
  const std::string whole = tokenizer.decode(ids);
  require(sent == whole.substr(0, whole.find(stop)), "a stream ends before its first stop string");
}

bool run_text(std::string_view input) {
  Choices choices(take_section(input));
  const std::string_view stop = take_section(input);
  const int style = choices.below(kStyles);
  const Tokenizer& tokenizer = tokenizer_of(style);

  std::string text;
  if (!accepts<Error>([&] { text = decode_text(input, "prompt.txt"); })) {
    const bool encodes = accepts<std::invalid_argument>([&] { tokenizer.encode(input); });
    require(encodes == is_utf8(input), "the tokenizer takes UTF-8 and nothing else");
    return false;
  }
  require(is_utf8(text), "a decoded file is UTF-8");
  std::vector<int32_t> ids = check_round_trip(style, text, choices);
  // A model may put any id anywhere.
  while (!choices.exhausted()) {
    const int offset = choices.below(ids.size() + 1);
    ids.insert(ids.begin() + offset, choices.rarely() ? choices.byte() + 128 : choices.byte());
  }
  const bool streams = accepts<std::invalid_argument>([&] { check_stream(tokenizer, ids, stop); });
  require(streams == (!stop.empty() && is_utf8(stop)), "only a bad stop string is refused");
  return streams;
}

std::vector<std::string> text_seeds() {
  using namespace std::string_view_literals;
  std::vector<std::string> seeds;
  for (
      const std::string_view file : {
          "aaaaab aab<s>>It's 2025,  we'll see.\r\n\n a cat, bobcat<s> \t"sv,
          "\uFEFFe\u0301\u0323 \u212B \u1100\u1161\u11A8 \uAC00\u11A8 \u0958 <s>\u0338 \U0001F600"sv,
          "\u00e9\u20ac\U0001F600\r\n"sv,
      }) {
    for (char style = 0; style < kStyles; ++style) {
      seeds.push_back(concat(style, common_choices(seeds.size(), 8), kSeparator,
                             style == kQwen ? "\u00e9\u20ac" : "see!", kSeparator, file));
    }
  }
  return seeds;
}

}  // namespace

const Target kTextTarget{"text", run_text, text_seeds};

}  // namespace warpfuse::fuzz
