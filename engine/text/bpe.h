// The "model" of tokenizer.json: byte-pair encoding of words.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "text/pre_tokenizer.h"
#include "text/tokenizer_file.h"
#include "text/vocabulary.h"

namespace warpfuse {

class Bpe {
 public:
  // Throws ModelError.
  explicit Bpe(const TokenizerFile& file);

  const Vocabulary& vocabulary() const { return vocabulary_; }

  // Appends to `ids`. A word of n characters takes O(n log n).
  void encode(const Words& words, std::vector<int32_t>& ids) const;

 private:
  // Appends the tokens that merging starts from: one for each character, where there is one.
  void spell(std::string_view word, std::vector<int32_t>& ids) const;

  Vocabulary vocabulary_;
  std::array<int32_t, 256> byte_ids_{};  // all kNoToken without byte fallback
  int32_t unknown_id_ = kNoToken;
  bool fuse_unknown_ = false;
  bool ignore_merges_ = false;  // a word that is a token skips merging
};

}  // namespace warpfuse
