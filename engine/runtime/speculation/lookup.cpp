#include "runtime/speculation/lookup.h"

#include <algorithm>
#include <utility>

#include "core/math.h"

namespace warpfuse {

Lookup::Lookup(std::span<int32_t> table) : ends_(table) { std::ranges::fill(ends_, 0); }

void Lookup::read(const TokenHistory& tokens) {
  while (size_ < tokens.size()) {
    agreed_ = agreed_ > 0 && tokens[source_] == tokens[size_] ? agreed_ + 1 : 0;
    ++source_;
    if (++size_ < kKeyTokens) continue;
    const int earlier = std::exchange(latest_end(tokens), size_);
    if (agreed_ < kKeyTokens) follow(tokens, earlier);
  }
}

// The longer two passages have agreed, the longer they are likely to.
int Lookup::available() const {
  return agreed_ >= required_ ? std::min(agreed_, size_ - source_) : 0;
}

void Lookup::learn(int hits, int guesses) {
  required_ = 2 * hits >= guesses ? std::max(required_ / 2, kKeyTokens)
                                  : std::min(required_ * 2, kLongestRequired);
}

int32_t& Lookup::latest_end(const TokenHistory& tokens) {
  uint64_t hash = 0;
  for (int position = size_ - kKeyTokens; position < size_; ++position) {
    hash = mix_bits(hash + tokens[position]);
  }
  return ends_[hash & (ends_.size() - 1)];
}

// Comparing the tokens also exposes a clash of hashes.
void Lookup::follow(const TokenHistory& tokens, int source) {
  source_ = source;
  agreed_ = 0;
  while (agreed_ < std::min(source, kLongestRequired) &&
         tokens[source - 1 - agreed_] == tokens[size_ - 1 - agreed_]) {
    ++agreed_;
  }
}

}  // namespace warpfuse
