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

  // False if the callback allows no token. Throws what that throws, or std::invalid_argument if the
  // bans leave nothing.
  bool update(std::span<const int32_t> output);

  // The allowed tokens that have no ban.
  std::span<const uint32_t> allowed() const { return allowed_; }

 private:
  bool allows_any() const;

  const Task& task_;
  std::vector<uint32_t> allowed_;
};

}  // namespace warpfuse
