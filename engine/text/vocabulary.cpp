#include "text/vocabulary.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <iomanip>

namespace warpfuse {
namespace {

// Far above any real vocabulary. Tables are indexed by id, so a wild one would exhaust memory.
constexpr int32_t kIdLimit = 1 << 22;
constexpr size_t kMaxUnusedIds = 1 << 18;

size_t table_size(size_t entries) { return std::bit_ceil(2 * entries + 1); }

template <class... Parts>
[[noreturn]] void reject(const TokenizerFile& file, const Parts&... parts) {
  fail<ModelError>(file.json.source(), ": ", parts..., "; correct the file, or download it again");
}

}  // namespace

Vocabulary::Vocabulary(const TokenizerFile& file) {
  read_tokens(file);
  read_merges(file);
}

void Vocabulary::read_tokens(const TokenizerFile& file) {
  if (!file.json["model"]["vocab"].is_object()) {
    reject(file, R"("model.vocab" must be an object that maps each token to its id)");
  }
  ids_.assign(table_size(file.vocab.size()), kNoToken);
  tokens_.resize(file.vocab.size());
  const size_t limit = std::min<size_t>(kIdLimit, file.vocab.size() + kMaxUnusedIds);
  for (const auto& [text, id] : file.vocab) {
    if (!id || *id >= limit) {
      reject(file, "the token ", std::quoted(text), " needs an id from 0 to ", limit - 1);
    }
    if (*id >= tokens_.size()) tokens_.resize(*id + 1);
    if (!tokens_[*id].empty()) {
      reject(file, std::quoted(tokens_[*id]), " and ", std::quoted(text), " share the id ", *id);
    }
    int32_t& slot = ids_[slot_of(text)];
    if (slot == kNoToken) ++count_;
    slot = static_cast<int32_t>(*id);
    tokens_[*id] = text;
  }
}

void Vocabulary::read_merges(const TokenizerFile& file) {
  if (!file.json["model"]["merges"].is_array()) reject(file, R"("model.merges" must be a list)");
  merges_.resize(table_size(file.merges.size()));
  std::string joined;
  for (uint32_t rank = 0; rank < file.merges.size(); ++rank) {
    const auto id_of = [&](std::string_view token) {
      const int32_t id = find(token);
      if (id == kNoToken) {
        reject(file, "merge ", rank + 1, " needs ", std::quoted(token), ", which is not a token");
      }
      return id;
    };
    const auto& pair = file.merges[rank];
    if (!pair) reject(file, "merge ", rank + 1, " does not name two tokens");
    joined.assign(pair->left).append(pair->right);
    const Merge merge{id_of(pair->left), id_of(pair->right), id_of(joined), rank};
    merges_[slot_of(merge.left, merge.right)] = merge;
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
