// Guesses that a sequence will go on as it did the last time that its latest tokens came up.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace warpfuse {

// It follows a source: an earlier passage that ends as the sequence does. It drafts once the two
// have agreed for long enough, and asks for more after each draft that misses. Only the constructor
// allocates.
class Drafter {
 public:
  // `capacity` counts the prompt and all that will be pushed.
  Drafter(std::span<const int32_t> prompt, int capacity);

  void push(int32_t token);

  bool has_draft() const { return agreed_ >= required_; }

  // The latest token, then a draft of up to `most`. Valid for the drafter's life.
  std::span<const int32_t> next_rows(int most) const;

  // The first `hits` tokens of a draft were right.
  void learn(int hits, int drafted);

 private:
  static constexpr int kKeyTokens = 3;
  static constexpr int kLongestRequired = 32;

  int size() const { return static_cast<int>(tokens_.size()); }
  int32_t& latest_end();
  void follow(int source);

  std::vector<int32_t> tokens_;
  std::vector<int32_t> ends_;  // by a hash of kKeyTokens: the index after their latest occurrence
  int source_ = 0;             // the index of the token that is expected next
  int agreed_ = 0;             // tokens before it that equal the latest ones
  int required_ = kKeyTokens;
};

}  // namespace warpfuse
