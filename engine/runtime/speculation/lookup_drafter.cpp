// Drafts by a Lookup for each sequence, with no model.
#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "core/host_memory.h"
#include "runtime/speculation/drafter.h"
#include "runtime/speculation/lookup.h"

namespace warpfuse {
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
