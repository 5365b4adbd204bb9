#include "runtime/drafter.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/math.h"

namespace warpfuse {

Drafter::Drafter(std::span<const int32_t> prompt, int capacity)
    : ends_(std::bit_ceil(size_t{4} * capacity)) {
  tokens_.reserve(capacity);
  for (const int32_t token : prompt) push(token);
}

void Drafter::push(int32_t token) {
  agreed_ = agreed_ > 0 && tokens_[source_] == token ? agreed_ + 1 : 0;
  ++source_;
  tokens_.push_back(token);
  if (size() < kKeyTokens) return;
  const int earlier = std::exchange(latest_end(), size());
  if (agreed_ < kKeyTokens) follow(earlier);
}

std::span<const int32_t> Drafter::next_rows(int most) const {
  if (!has_draft()) return std::span(tokens_).last(1);
  // The longer two passages have agreed, the longer they are likely to.
  return std::span(tokens_).subspan(source_ - 1, 1 + std::min({most, agreed_, size() - source_}));
}

void Drafter::learn(int hits, int drafted) {
  required_ = 2 * hits >= drafted ? std::max(required_ / 2, kKeyTokens)
                                  : std::min(required_ * 2, kLongestRequired);
}

int32_t& Drafter::latest_end() {
  uint64_t hash = 0;
  for (const int32_t token : std::span(tokens_).last(kKeyTokens)) hash = mix_bits(hash + token);
  return ends_[hash & (ends_.size() - 1)];
}

// Comparing the tokens also exposes a clash of hashes.
void Drafter::follow(int source) {
  source_ = source;
  agreed_ = 0;
  while (agreed_ < std::min(source, kLongestRequired) &&
         tokens_[source - 1 - agreed_] == tokens_[size() - 1 - agreed_]) {
    ++agreed_;
  }
}

}  // namespace warpfuse
