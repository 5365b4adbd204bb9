#include "checkpoint/gguf/vocabulary.h"

#include <algorithm>
#include <functional>
#include <unordered_set>
#include <utility>

#include "checkpoint/gguf/pipelines.h"
#include "core/utf8.h"

namespace warpfuse::gguf {
namespace {

constexpr size_t kMaxAddedTokens = 1 << 16;

using Merges = std::vector<std::optional<TokenizerFile::Pair>>;

// Gemma 3 defines such tokens, and its tokenizer.json also reaches them by merging.
bool is_defined_space(const Tokens& tokens, int id) {
  return tokens.model == "llama" && tokens.types[id] == TokenType::kUserDefined &&
         tokens.texts[id].find_first_not_of(" \t\n") == std::string_view::npos;
}

// The converter has turned the ▁ of a user-defined token into a space.
std::string spelling_of(const Tokens& tokens, int id) {
  if (!is_defined_space(tokens, id)) return std::string(tokens.texts[id]);
  std::string spelling;
  for (const char byte : tokens.texts[id]) spelling += byte == ' ' ? "▁" : std::string(1, byte);
  return spelling;
}

// The file has no flags for its added tokens, so those of the models that set any are known here.
nlohmann::json describe_added_tokens(const Tokens& tokens) {
  const bool is_phi3 =
      tokens.model == "llama" && tokens.file["general.architecture"].text_or("") == "phi3";
  const std::vector<int> ends = tokens.ends();
  nlohmann::json added = nlohmann::json::array();
  for (int id = 0; id < tokens.size(); ++id) {
    if (!tokens.is_added(id)) continue;
    if (added.size() == kMaxAddedTokens) {
      tokens["token_type"].reject("with more added tokens than the limit of ", kMaxAddedTokens,
                                  kConvertAgain);
    }
    const std::string text = spelling_of(tokens, id);
    // The converter makes Gemma 4's markers user-defined so that llama.cpp prints them.
    const bool is_marker =
        tokens.model == "gemma4" && (text.starts_with("<|") || text.ends_with("|>"));
    const bool is_end = std::ranges::count(ends, id) > 0;
    added.push_back(
        {{"content", text},
         {"special", tokens.types[id] != TokenType::kUserDefined || is_marker || is_end},
         {"normalized", false},
         {"rstrip", is_phi3 && text != "<unk>" && text != "<s>" && text != "<|endoftext|>"}});
  }
  return added;
}

Merges read_merges(const Value& list) {
  if (!list) list.reject("but this kind of tokenizer needs it", kConvertAgain);
  const std::vector<std::string_view> lines = list.texts();
  Merges merges(lines.size());
  for (size_t rank = 0; rank < lines.size(); ++rank) {
    const size_t space = lines[rank].find(' ', 1);
    if (space == std::string_view::npos) continue;
    merges[rank] = {std::string(lines[rank].substr(0, space)),
                    std::string(lines[rank].substr(space + 1))};
  }
  return merges;
}

// By id. A file that was made without tokenizer.model gives all tokens one score, and their order
// is then all that is left of their ranks.
std::vector<double> read_scores(const Tokens& tokens) {
  const Value list = tokens["scores"];
  std::vector<double> scores = list.numbers();
  if (list && std::ssize(scores) < tokens.size()) {
    list.reject("but there are ", tokens.size(), " tokens", kConvertAgain);
  }
  const bool are_equal = std::ranges::adjacent_find(scores, std::not_equal_to()) == scores.end();
  scores.resize(tokens.size());
  for (int id = 0; id < tokens.size(); ++id) {
    if (are_equal) scores[id] = -id;
    if (is_defined_space(tokens, id)) scores[id] = 1;  // above any that was learned
  }
  return scores;
}

// SentencePiece joins whichever neighbours make the token with the highest score. So each way of
// cutting a token into two is a merge, and they are ranked as transformers ranks them.
Merges derive_merges(const Tokens& tokens, std::span<const TokenizerFile::Token> vocab) {
  struct Cut {
    double score;
    std::string_view left, right;
  };
  const std::vector<double> scores = read_scores(tokens);
  std::unordered_set<std::string_view> known(vocab.size());
  for (const TokenizerFile::Token& token : vocab) known.insert(token.text);
  std::vector<Cut> cuts;
  for (const TokenizerFile::Token& token : vocab) {
    const auto id = static_cast<int>(*token.id);
    if (tokens.types[id] != TokenType::kNormal && !is_defined_space(tokens, id)) continue;
    const std::string_view text = token.text;
    for (size_t at = 1; at < text.size(); ++at) {
      if (utf8::is_continuation(text[at])) continue;
      const Cut cut{scores[id], text.substr(0, at), text.substr(at)};
      if (known.contains(cut.left) && known.contains(cut.right)) cuts.push_back(cut);
    }
    if (cuts.size() > kMaxListSize) {
      tokens["tokens"].reject("with more merges than the limit of ", kMaxListSize, kConvertAgain);
    }
  }
  const auto length = [](std::string_view text) {
    return std::ranges::count_if(text, std::not_fn(utf8::is_continuation));
  };
  std::ranges::stable_sort(cuts, [&](const Cut& a, const Cut& b) {
    if (a.score != b.score) return a.score > b.score;
    return std::pair(length(a.left), length(a.right)) > std::pair(length(b.left), length(b.right));
  });
  Merges merges;
  merges.reserve(cuts.size());
  for (const Cut& cut : cuts) merges.push_back({{std::string(cut.left), std::string(cut.right)}});
  return merges;
}

}  // namespace

TokenizerFile as_tokenizer_file(const Tokens& tokens) {
  nlohmann::json description = describe_pipeline(tokens);
  description["added_tokens"] = describe_added_tokens(tokens);
  description["model"]["vocab"] = nlohmann::json::object();
  description["model"]["merges"] = nlohmann::json::array();
  TokenizerFile file{Json::parse(description.dump(), tokens.file.name())};
  file.vocab.reserve(tokens.size());
  for (int id = 0; id < tokens.size(); ++id) {
    // The converter fills the gaps in the ids with unused tokens.
    if (tokens.types[id] == TokenType::kUnused || tokens.texts[id].empty()) continue;
    file.vocab.push_back({spelling_of(tokens, id), id});
  }
  file.merges =
      tokens.model == "llama" ? derive_merges(tokens, file.vocab) : read_merges(tokens["merges"]);
  return file;
}

}  // namespace warpfuse::gguf
