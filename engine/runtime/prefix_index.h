// Which pages of the KV cache hold which prefixes of prompts.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/batch.h"

namespace warpfuse {

// Shared, so that a copy does not allocate. Null stands for the empty salt.
using CacheSalt = std::shared_ptr<const std::string>;

// Some whole pages of tokens from a sequence's start. No name is given out twice, so what follows
// a forgotten prefix can never be found again.
struct Prefix {
  uint64_t name = 0;  // 0 for no pages
  CacheSalt salt;     // what tells the prefixes of no pages apart; null in all others
};

// Compares the salts and tokens themselves, never a hash of them. Only resize() allocates.
class PrefixIndex {
 public:
  using Tokens = std::span<const int32_t, kPageTokens>;

  struct Entry {
    int32_t page = 0;
    Prefix prefix;  // that ends with it
  };

  // To no fewer pages.
  void resize(int pages);

  std::optional<Entry> find(const Prefix& before, Tokens tokens, int group) const;

  // Lists a page that is not listed, and whose contents find() does not know.
  Prefix add(const Prefix& before, Tokens tokens, int group, int32_t page);

  // Lists `page`, which is not listed, in place of `twin`.
  void replace(int32_t twin, int32_t page);

  bool lists(int32_t page) const { return pages_[page].spare.empty(); }
  void forget(int32_t page);

 private:
  struct Key {
    Prefix before;
    int group;  // the cache group
    std::array<int32_t, kPageTokens> tokens;

    bool operator<(const Key& other) const;
  };
  using Entries = std::map<Key, Entry>;

  // Each has a node of its own, which is in the map or else spare.
  struct Page {
    Entries::node_type spare;
    Entries::iterator listed;
  };

  static Key key_of(const Prefix& before, Tokens tokens, int group);

  Entries entries_;
  std::vector<Page> pages_;
  uint64_t names_ = 0;
};

}  // namespace warpfuse
