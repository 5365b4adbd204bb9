#include "runtime/speculation/lookup.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "core/host_memory.h"
#include "runtime/speculation/drafter.h"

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

namespace {

class LookupDrafter final : public Drafter {
 public:
  explicit LookupDrafter(const BackendConfig& config)
      : Drafter({}),
        tables_(sizeof(int32_t) * kLargestTable * config.slots),
        slots_(config.slots) {}

  void open(int slot) override { slots_[slot].lookup = {}; }

  // A prompt is read only now, so that its first token does not wait.
  int available(int slot, const Request& request) override {
    Lookup& lookup = slots_[slot].lookup;
    if (!lookup.is_started()) {
      const size_t size = std::min(std::bit_ceil(size_t{4} * request.task().rows()), kLargestTable);
      lookup = Lookup({reinterpret_cast<int32_t*>(tables_.data()) + slot * kLargestTable, size});
    }
    lookup.read(request.history());
    return lookup.available();
  }

  std::span<const int32_t> rows(int slot, const Request& request, int guesses) override {
    auto& [lookup, rows] = slots_[slot];
    for (int row = 0; row <= guesses; ++row)
      rows[row] = request.history()[lookup.source() - 1 + row];
    return std::span(rows).first(1 + guesses);
  }

  void submit(const ScheduledStep& step, Backend& backend) override { backend.submit(step); }

  void learn(int slot, int hits, int guesses) override { slots_[slot].lookup.learn(hits, guesses); }

 private:
  static constexpr size_t kLargestTable = 1 << 16;

  struct Slot {
    Lookup lookup;
    std::array<int32_t, kDecodeRows> rows;
  };

  HostMemory tables_;
  std::vector<Slot> slots_;
};

}  // namespace

std::unique_ptr<Drafter> make_lookup_drafter(const BackendConfig& config) {
  return std::make_unique<LookupDrafter>(config);
}

}  // namespace warpfuse
