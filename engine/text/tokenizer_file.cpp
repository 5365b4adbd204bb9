#include "text/tokenizer_file.h"

#include <array>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

namespace warpfuse {
namespace {

const std::string& text_of(const nlohmann::json& string) {
  return string.get_ref<const std::string&>();
}

// A merge is written "a b" or ["a", "b"].
std::optional<TokenizerFile::Pair> read_merge(const nlohmann::json& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return {{text_of(merge[0]), text_of(merge[1])}};
  }
  if (!merge.is_string()) return std::nullopt;
  const std::string& text = text_of(merge);
  const size_t space = text.find(' ');
  if (space == std::string::npos || space != text.rfind(' ')) return std::nullopt;
  return {{text.substr(0, space), text.substr(space + 1)}};
}

}  // namespace

TokenizerFile TokenizerFile::read(const std::filesystem::path& path) {
  std::vector<Token> vocab;
  const auto take_token = [&](std::string_view text, const nlohmann::json& id) {
    vocab.push_back({.text = std::string(text)});
    if (id.is_number_unsigned()) vocab.back().id = id.get<uint64_t>();
  };
  std::vector<std::optional<Pair>> merges;
  const auto take_merge = [&](std::string_view /*name*/, const nlohmann::json& merge) {
    // Some converters carry over the first line of merges.txt.
    const bool is_header = merge.is_string() && text_of(merge).starts_with("#version");
    if (!is_header) merges.push_back(read_merge(merge));
  };
  const std::array tables = {Json::Table{"model", "vocab", take_token},
                             Json::Table{"model", "merges", take_merge}};
  Json json = Json::read(path, tables);
  return {std::move(json), std::move(vocab), std::move(merges)};
}

}  // namespace warpfuse
