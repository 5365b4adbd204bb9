#include "text/bpe.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <span>
#include <string>

#include "core/utf8.h"
#include "text/byte_tokens.h"
#include "text/components.h"

namespace warpfuse {
namespace {

// Applies merges to one word after another, lowest rank first and then leftmost first.
class Merger {
 public:
  explicit Merger(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  void merge(std::span<const int32_t> word, std::vector<int32_t>& out) {
    symbols_.clear();
    for (uint32_t i = 0; i < word.size(); ++i) {
      symbols_.push_back({.id = word[i], .previous = i - 1, .next = i + 1});
    }
    for (uint32_t i = 0; i < word.size(); ++i) offer(i);

    while (!queue_.empty()) {
      const uint64_t candidate = queue_.top();
      queue_.pop();
      const auto position = static_cast<uint32_t>(candidate);
      // An entry goes stale when either of its symbols merges with another.
      const Merge* merge = symbols_[position].merge;
      if (merge != nullptr && merge->rank == candidate >> 32) absorb_next(position, merge->result);
    }
    for (uint32_t i = 0; i < word.size(); i = symbols_[i].next) out.push_back(symbols_[i].id);
  }

 private:
  struct Symbol {
    int32_t id;
    uint32_t previous, next;       // out of range at either end of the word
    const Merge* merge = nullptr;  // with the next symbol
  };

  void offer(uint32_t position) {
    Symbol& symbol = symbols_[position];
    symbol.merge = nullptr;
    if (symbol.next >= symbols_.size()) return;
    const Merge& merge = vocabulary_.find_merge(symbol.id, symbols_[symbol.next].id);
    if (merge.result == kNoToken) return;
    symbol.merge = &merge;
    queue_.push(uint64_t{merge.rank} << 32 | position);
  }

  void absorb_next(uint32_t position, int32_t result) {
    Symbol& symbol = symbols_[position];
    Symbol& absorbed = symbols_[symbol.next];
    absorbed.merge = nullptr;
    symbol.id = result;
    symbol.next = absorbed.next;
    if (symbol.next < symbols_.size()) symbols_[symbol.next].previous = position;
    if (symbol.previous < symbols_.size()) offer(symbol.previous);
    offer(position);
  }

  const Vocabulary& vocabulary_;
  std::vector<Symbol> symbols_;
  // Each entry is a rank above a position.
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> queue_;
};

const TokenizerFile& require_plain_bpe(const TokenizerFile& file) {
  const Json model = file.json["model"];
  if (!model) model.reject("so this is not a tokenizer; download the file again");
  // GPT-2's file is older than the key.
  if (model["type"].value_or<std::string>("BPE") != "BPE") refuse(model["type"], "a BPE model");
  if (model["dropout"].value_or(0.0) != 0) refuse(model["dropout"], "no dropout");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].value_or<std::string>("").empty()) refuse(model[affix], "no word affixes");
  }
  return file;
}

}  // namespace

Bpe::Bpe(const TokenizerFile& file) : vocabulary_(require_plain_bpe(file)) {
  const Json model = file.json["model"];
  fuse_unknown_ = model["fuse_unk"].value_or(false);
  ignore_merges_ = model["ignore_merges"].value_or(false);
  const bool byte_fallback = model["byte_fallback"].value_or(false);
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    byte_ids_[byte] =
        byte_fallback ? vocabulary_.find(fallback_token(static_cast<uint8_t>(byte))) : kNoToken;
  }
  if (const Json unknown = model["unk_token"]) {
    unknown_id_ = vocabulary_.find(unknown.as<std::string>());
  }
}

void Bpe::encode(const Words& words, std::vector<int32_t>& ids) const {
  Merger merger(vocabulary_);
  std::vector<int32_t> spelling;
  for (const ByteRange range : words.ranges) {
    const std::string_view word = range.of(words.text);
    if (const int32_t id = ignore_merges_ ? vocabulary_.find(word) : kNoToken; id != kNoToken) {
      ids.push_back(id);
      continue;
    }
    spelling.clear();
    spell(word, spelling);
    merger.merge(spelling, ids);
  }
}

// As in the reference, an unknown token waits for the next character of the vocabulary, so byte
// tokens in between go ahead of it.
void Bpe::spell(std::string_view word, std::vector<int32_t>& ids) const {
  const auto id_of_byte = [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)]; };
  const auto has_token = [&](char byte) { return id_of_byte(byte) != kNoToken; };
  bool unknown_waits = false;
  const auto release_unknown = [&] {
    if (unknown_waits) ids.push_back(unknown_id_);
    unknown_waits = false;
  };

  utf8::for_each_character(word, [&](std::string_view character) {
    if (const int32_t id = vocabulary_.find(character); id != kNoToken) {
      release_unknown();
      ids.push_back(id);
    } else if (std::ranges::all_of(character, has_token)) {
      for (const char byte : character) ids.push_back(id_of_byte(byte));
    } else if (unknown_id_ != kNoToken) {
      if (!fuse_unknown_) release_unknown();
      unknown_waits = true;
    }
  });
  release_unknown();
}

}  // namespace warpfuse
