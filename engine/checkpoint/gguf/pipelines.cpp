#include "checkpoint/gguf/pipelines.h"

#include <algorithm>
#include <string>
#include <vector>

#include "core/join.h"

namespace warpfuse::gguf {
namespace {

using nlohmann::json;

constexpr std::string_view kContractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
constexpr std::string_view kBeforeWord = R"([^\r\n\p{L}\p{N}]?)";
constexpr std::string_view kSpaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";

// Llama 3's rule, with other `letters` or runs of `digits`.
std::string words(std::string_view letters, std::string_view digits) {
  return concat(kContractions, '|', kBeforeWord, '[', letters, "]+|", digits, R"(| ?[^\s)", letters,
                R"(\p{N}]+[\r\n]*)", kSpaces);
}

// The same where a capital starts a new word.
std::string cased_words(std::string_view ending, std::string_view digits) {
  constexpr std::string_view kUpper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  constexpr std::string_view kLower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  return concat(kBeforeWord, kUpper, '*', kLower, '+', ending, '|', kBeforeWord, kUpper, '+',
                kLower, '*', ending, '|', digits, R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*)", kSpaces);
}

struct PreTokenizer {
  std::vector<std::string_view> names;
  std::string pattern;     // whose matches are cut out first, if there is one
  bool then_gpt2 = false;  // whether GPT-2's rule follows
  bool normalizes = false;
  bool ignores_merges = false;
  bool adds_bos = false;  // unless the file says otherwise
};

std::vector<PreTokenizer> known_pre_tokenizers() {
  constexpr std::string_view kLetter = R"(\p{L})";
  constexpr std::string_view kDigit = R"(\p{N})";
  constexpr std::string_view kDigits = R"(\p{N}{1,3})";
  const std::string llama3 = words(kLetter, kDigits);
  return {
      {.names = {"gpt-2", "phi-2", "granite-docling"}, .then_gpt2 = true},
      {.names = {"smollm", "refact", "starcoder"},
       .pattern = std::string(kDigit),
       .then_gpt2 = true},
      {.names = {"llama-bpe", "llama3", "llama-v3"},
       .pattern = llama3,
       .ignores_merges = true,
       .adds_bos = true},
      {.names = {"smaug-bpe"}, .pattern = llama3, .ignores_merges = true},  // Llama 3's vocabulary
      {.names = {"dbrx"}, .pattern = llama3},
      {.names = {"qwen2", "deepseek-r1-qwen"},
       .pattern = words(kLetter, kDigit),
       .normalizes = true},
      {.names = {"qwen35"}, .pattern = words(R"(\p{L}\p{M})", kDigit), .normalizes = true},
      {.names = {"tekken", "pixtral"},
       .pattern = cased_words("", kDigit),
       .ignores_merges = true,
       .adds_bos = true},
      {.names = {"gpt-4o", "llama4"},
       .pattern = cased_words(concat(kContractions, '?'), kDigits),
       .ignores_merges = true},
  };
}

PreTokenizer find_pre_tokenizer(const Tokens& tokens) {
  const Value stated = tokens["pre"];
  std::string_view name = stated.text_or("default");
  const std::string_view architecture = tokens.file["general.architecture"].text_or("");
  // The converter's sample text does not tell these apart, but spaces ahead of a digit do.
  if (name == "refact" && architecture.starts_with("granite")) name = "gpt-2";
  if (name == "default") {  // which says nothing, but these architectures have only one
    if (architecture == "gpt2") name = "gpt-2";
    if (architecture == "gptoss") name = "gpt-4o";
  }
  std::vector<std::string_view> names;
  for (const PreTokenizer& each : known_pre_tokenizers()) {
    if (std::ranges::count(each.names, name) > 0) return each;
    names.insert(names.end(), each.names.begin(), each.names.end());
  }
  stated.reject("so the pre-tokenizer is unknown; use a file with one of these: ",
                join(names, ", "));
}

json step(std::string_view type, json settings = json::object()) {
  settings["type"] = type;
  return settings;
}

json replacing(std::string_view from, std::string_view to) {
  return step("Replace", {{"pattern", {{"String", from}}}, {"content", to}});
}

json surrounding(const Tokens& tokens, bool adds_bos) {
  json processor = step("TemplateProcessing");
  const auto add = [&](const char* role) {
    if (const auto id = tokens.id_of(role)) {
      processor["single"].push_back({{"SpecialToken", {{"id", role}}}});
      processor["special_tokens"][role]["ids"].push_back(*id);
    }
  };
  if (adds_bos) add("bos");
  processor["single"].push_back({{"Sequence", {{"id", "A"}}}});
  if (tokens["add_eos_token"].flag_or(false)) add("eos");
  return processor;
}

json byte_level(const Tokens& tokens) {
  const PreTokenizer pre = find_pre_tokenizer(tokens);
  json steps = json::array();
  if (!pre.pattern.empty()) steps.push_back(step("Split", {{"pattern", {{"Regex", pre.pattern}}}}));
  steps.push_back(step("ByteLevel", {{"add_prefix_space", false}, {"use_regex", pre.then_gpt2}}));
  return {{"normalizer", tokens["normalizer.nfc"].flag_or(pre.normalizes) ? step("NFC") : json()},
          {"pre_tokenizer", step("Sequence", {{"pretokenizers", steps}})},
          {"model", {{"ignore_merges", pre.ignores_merges}}},
          {"post_processor", surrounding(tokens, tokens["add_bos_token"].flag_or(pre.adds_bos))},
          {"decoder", step("ByteLevel")}};
}

// Spaces are spelled ▁, and a character that is no token is spelled in bytes.
json sentence_piece(const Tokens& tokens) {
  const bool is_gemma4 = tokens.model == "gemma4";  // early files of which deny that they add BOS
  const bool has_prefix = tokens["add_space_prefix"].flag_or(!is_gemma4);
  json decoders = {replacing("▁", " "), step("ByteFallback"), step("Fuse")};
  if (has_prefix) decoders.push_back(step("Strip", {{"content", " "}, {"start", 1}, {"stop", 0}}));
  json pipeline = {
      {"model", {{"byte_fallback", true}, {"fuse_unk", true}}},
      {"post_processor", surrounding(tokens, is_gemma4 || tokens["add_bos_token"].flag_or(true))},
      {"decoder", step("Sequence", {{"decoders", decoders}})}};
  if (const auto id = tokens.id_of("unknown")) pipeline["model"]["unk_token"] = tokens.texts[*id];

  if (const Value scheme = tokens["metaspace.prepend_scheme"]; scheme && has_prefix) {
    pipeline["pre_tokenizer"] = step(
        "Metaspace", {{"replacement", "▁"}, {"prepend_scheme", scheme.text()}, {"split", false}});
  } else {
    json steps = json::array({replacing(" ", "▁")});
    if (has_prefix) steps.push_back(step("Prepend", {{"prepend", "▁"}}));
    pipeline["normalizer"] = step("Sequence", {{"normalizers", steps}});
  }
  return pipeline;
}

}  // namespace

json describe_pipeline(const Tokens& tokens) {
  for (const char* key : {"normalizer.lowercase", "normalizer.strip_accents"}) {
    if (tokens[key].flag_or(false)) tokens[key].reject("which is not supported; use another model");
  }
  if (tokens.model == "gpt2") return byte_level(tokens);
  if (tokens.model == "llama" || tokens.model == "gemma4") return sentence_piece(tokens);
  tokens["model"].reject("which is not supported; use a file with gpt2, llama or gemma4");
}

}  // namespace warpfuse::gguf
