#include "text/vocabulary.h"

#include <bit>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

namespace warpfuse {
namespace {

// Far above any real vocabulary. Tables are indexed by id, so a wild one would exhaust memory.
constexpr int32_t kIdLimit = 1 << 22;

constexpr std::string_view kCure = "; correct the file, or download it again";

size_t table_size(size_t entries) { return std::bit_ceil(2 * entries + 1); }

std::string_view text_of(const nlohmann::json& string) {
  return string.get_ref<const std::string&>();
}

// A merge is written "a b" or ["a", "b"].
std::optional<std::pair<std::string_view, std::string_view>> halves_of(
    const nlohmann::json& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return std::pair(text_of(merge[0]), text_of(merge[1]));
  }
  if (!merge.is_string()) return std::nullopt;
  const std::string_view text = text_of(merge);
  const size_t space = text.find(' ');
  if (space == std::string_view::npos || space != text.rfind(' ')) return std::nullopt;
  return std::pair(text.substr(0, space), text.substr(space + 1));
}

}  // namespace

Vocabulary::Vocabulary(const Json& model) {
  read_tokens(model["vocab"]);
  read_merges(model["merges"]);
}

void Vocabulary::read_tokens(const Json& vocab) {
  if (!vocab.is_object()) vocab.reject("but must map each token to its id", kCure);
  const auto& entries = vocab.raw().get_ref<const nlohmann::json::object_t&>();
  ids_.assign(table_size(entries.size()), kNoToken);
  tokens_.resize(entries.size());
  for (const auto& [token, number] : entries) {
    if (!number.is_number_unsigned() || number.get<uint64_t>() >= kIdLimit) {
      vocab[token].reject("but must be an id from 0 to ", kIdLimit - 1, kCure);
    }
    const auto id = number.get<size_t>();
    if (id >= tokens_.size()) tokens_.resize(id + 1);
    if (!tokens_[id].empty()) vocab[token].reject("as is \"", tokens_[id], '"', kCure);
    tokens_[id] = token;
    ids_[slot_of(token)] = static_cast<int32_t>(id);
    ++count_;
  }
}

void Vocabulary::read_merges(const Json& merges) {
  if (!merges.is_array()) merges.reject("but a BPE model must list its merges there", kCure);
  merges_.resize(table_size(merges.raw().size()));
  uint32_t rank = 0;
  const auto id_of = [&](std::string_view token) {
    const int32_t id = find(token);
    if (id == kNoToken) {
      merges.items()[rank].reject("but the vocabulary has no \"", token, '"', kCure);
    }
    return id;
  };
  std::string joined;
  for (const nlohmann::json& entry : merges.raw()) {
    // The header line of merges.txt, which some converters carry over.
    if (const bool header = entry.is_string() && text_of(entry).starts_with("#version"); !header) {
      const auto halves = halves_of(entry);
      if (!halves) merges.items()[rank].reject("but must name two tokens", kCure);
      joined.assign(halves->first).append(halves->second);
      const Merge merge{id_of(halves->first), id_of(halves->second), id_of(joined), rank};
      merges_[slot_of(merge.left, merge.right)] = merge;
    }
    ++rank;
  }
}

size_t Vocabulary::slot_of(std::string_view token) const {
  const size_t mask = ids_.size() - 1;
  size_t slot = std::hash<std::string_view>()(token) & mask;
  while (ids_[slot] != kNoToken && tokens_[ids_[slot]] != token) slot = (slot + 1) & mask;
  return slot;
}

size_t Vocabulary::slot_of(int32_t left, int32_t right) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;  // spreads a key into the high bits
  const uint64_t key = static_cast<uint64_t>(left) * kIdLimit + static_cast<uint64_t>(right);
  const size_t mask = merges_.size() - 1;
  for (size_t slot = (key * kGoldenRatio >> 40) & mask;; slot = (slot + 1) & mask) {
    const Merge& merge = merges_[slot];
    if (merge.result == kNoToken || (merge.left == left && merge.right == right)) return slot;
  }
}

}  // namespace warpfuse
