// The tokens and merges of a BPE model.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer_file.h"

namespace warpfuse {

inline constexpr int32_t kNoToken = -1;

struct Merge {
  int32_t left = kNoToken, right = kNoToken;
  int32_t result = kNoToken;
  uint32_t rank = 0;  // the lowest merges first
};

class Vocabulary {
 public:
  // Throws ModelError.
  explicit Vocabulary(const TokenizerFile& file);

  // Indexed by id, and empty where the ids have a gap.
  const std::vector<std::string>& tokens() const { return tokens_; }
  // Tokens, not counting gaps.
  int32_t count() const { return count_; }

  // kNoToken if there is none.
  int32_t find(std::string_view token) const { return ids_[slot_of(token)]; }
  // Its result is kNoToken if the two do not merge.
  const Merge& find_merge(int32_t left, int32_t right) const {
    return merges_[slot_of(left, right)];
  }

 private:
  void read_tokens(const TokenizerFile& file);
  void read_merges(const TokenizerFile& file);

  // The slot that holds the key, or else the free one where it belongs.
  size_t slot_of(std::string_view token) const;
  size_t slot_of(int32_t left, int32_t right) const;

  std::vector<std::string> tokens_;
  int32_t count_ = 0;
  // Hash tables with linear probing: a power of two in size, and under half full.
  std::vector<int32_t> ids_;
  std::vector<Merge> merges_;
};

}  // namespace warpfuse
