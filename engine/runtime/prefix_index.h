// Which pages of the KV cache hold which prefixes of prompts.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "model/batch.h"

namespace warpfuse {

// Names some whole pages of tokens from a sequence's start. No name is given out twice, so what
// follows a forgotten prefix can never be found again.
enum class Prefix : uint64_t { kEmpty };

// Compares the tokens themselves, never a hash of them. Only the constructor allocates.
class PrefixIndex {
 public:
  using Tokens = std::span<const int32_t, kPageTokens>;

  struct Entry {
    int32_t page;
    Prefix prefix;  // that ends with it
  };

  explicit PrefixIndex(int pages);

  std::optional<Entry> find(Prefix before, Tokens tokens) const;

  // Lists a page that is not listed, unless another one has the same contents.
  Prefix add(Prefix before, Tokens tokens, int32_t page);

  bool lists(int32_t page) const { return pages_[page].spare.empty(); }
  void forget(int32_t page);

 private:
  using Key = std::pair<Prefix, std::array<int32_t, kPageTokens>>;
  using Entries = std::map<Key, Entry>;

  // Each has a node of its own, which is in the map or else spare.
  struct Page {
    Entries::node_type spare;
    Entries::iterator listed;
  };

  static Key key_of(Prefix before, Tokens tokens);

  Entries entries_;
  std::vector<Page> pages_;
  uint64_t names_ = 0;
};

}  // namespace warpfuse
