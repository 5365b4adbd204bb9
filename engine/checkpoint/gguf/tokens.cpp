#include "checkpoint/gguf/tokens.h"

#include <algorithm>
#include <array>

namespace warpfuse::gguf {
namespace {

constexpr size_t kLongestToken = 1024;
constexpr size_t kMaxTokenBytes = 1 << 24;  // of all together

// A file names one end token, where the model's generation config had a list.
constexpr std::array<std::string_view, 13> kUsualEnds = {
    "<|endoftext|>",        "<|end_of_text|>", "<|eot_id|>",
    "<|eom_id|>",           "<|im_end|>",      "<|end|>",
    "<|return|>",           "<|call|>",        "<eos>",
    "<end_of_turn>",        "<turn|>",         "<|tool_response>",
    "<｜end▁of▁sentence｜>"};

}  // namespace

Tokens::Tokens(const File& stored) : file(stored), model((*this)["model"].text_or("none")) {
  if (model == "none" || model == "no_vocab") return;
  const Value list = (*this)["tokens"];
  texts = list.texts();
  if (texts.empty()) list.reject("but must list the tokens", kConvertAgain);
  size_t bytes = 0;
  for (const std::string_view text : texts) {
    bytes += text.size();
    if (text.size() <= kLongestToken && bytes <= kMaxTokenBytes) continue;
    list.reject("which passes the limit of ", kLongestToken, " bytes in a token or ",
                kMaxTokenBytes, " in all", kConvertAgain);
  }

  const Value stated = (*this)["token_type"];
  for (const int type : stated.integers()) {
    types.push_back(type <= static_cast<int>(TokenType::kByte) ? TokenType(type)
                                                               : TokenType::kUnused);
  }
  if (stated && types.size() < texts.size()) {
    stated.reject("but there are ", size(), " tokens", kConvertAgain);
  }
  types.resize(texts.size(), TokenType::kNormal);
}

Value Tokens::operator[](std::string_view key) const {
  return file[concat("tokenizer.ggml.", key)];
}

bool Tokens::is_added(int id) const {
  using enum TokenType;
  return types[id] == kUnknown || types[id] == kControl || types[id] == kUserDefined;
}

std::optional<int> Tokens::id_of(std::string_view role) const {
  double id = (*this)[concat(role, "_token_id")].number_or(-1);
  if (id < 0 && model == "llama") {  // SentencePiece's own
    constexpr std::array<std::string_view, 3> kFirst = {"unknown", "bos", "eos"};
    const auto* found = std::ranges::find(kFirst, role);
    if (found != kFirst.end()) id = static_cast<double>(found - kFirst.begin());
  }
  return id >= 0 && id < size() ? std::optional(static_cast<int>(id)) : std::nullopt;
}

std::vector<int> Tokens::ends() const {
  std::vector<int> ids;
  const auto add = [&](std::optional<int> id) {
    if (id && std::ranges::count(ids, *id) == 0) ids.push_back(*id);
  };
  for (const char* role : {"eos", "eot", "eom"}) add(id_of(role));
  const auto find = [&](std::string_view text) -> std::optional<int> {
    const auto id = static_cast<int>(std::ranges::find(texts, text) - texts.begin());
    return id < size() && is_added(id) ? std::optional(id) : std::nullopt;
  };
  for (const std::string_view text : kUsualEnds) {
    // In gpt-oss this one ends the reasoning, and the reply goes on.
    if (text != "<|end|>" || !find("<|return|>")) add(find(text));
  }
  return ids;
}

}  // namespace warpfuse::gguf
