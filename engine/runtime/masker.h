// Asks a request's callback which tokens may come next.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/task.h"

namespace warpfuse {

class Masker {
 public:
  // `task` has a mask, and must outlive this.
  explicit Masker(const Task& task);

  // Whether update() has seen all of `output`.
  bool is_current(std::span<const int32_t> output) const { return std::ssize(output) == seen_; }

  // The allowed tokens that have no ban, or an empty span if the callback allows none. Throws what
  // that throws, or std::invalid_argument if the bans leave nothing.
  std::span<const uint32_t> update(std::span<const int32_t> output);

 private:
  bool allows_any() const;

  const Task& task_;
  std::vector<uint32_t> allowed_;
  ptrdiff_t seen_ = -1;
};

}  // namespace warpfuse
