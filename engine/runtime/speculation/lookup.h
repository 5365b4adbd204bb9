// Guesses that a sequence will go on as it did the last time that its latest tokens came up.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/token_history.h"

namespace warpfuse {

// It follows a source: an earlier passage that ends as the sequence does. It drafts once the two
// have agreed for long enough, and asks for more after each draft that misses.
class Lookup {
 public:
  Lookup() = default;
  // `table` is its memory, whose size is a power of two. Where hashes clash, the later tokens win.
  explicit Lookup(std::span<int32_t> table);

  bool is_started() const { return !ends_.empty(); }

  // Takes in the tokens that are new since the last call.
  void read(const TokenHistory& tokens);

  // A draft copies up to available() of the sequence's tokens, from the position source() on.
  int available() const;
  int source() const { return source_; }

  // The first `hits` tokens of a draft were right.
  void learn(int hits, int guesses);

 private:
  static constexpr int kKeyTokens = 3;
  static constexpr int kLongestRequired = 32;

  int32_t& latest_end(const TokenHistory& tokens);
  void follow(const TokenHistory& tokens, int source);

  std::span<int32_t> ends_;  // by a hash of kKeyTokens: the position after their latest occurrence
  int size_ = 0;             // of the tokens that it has read
  int source_ = 0;           // the position of the token that is expected next
  int agreed_ = 0;           // tokens before it that equal the latest ones
  int required_ = kKeyTokens;
};

}  // namespace warpfuse
