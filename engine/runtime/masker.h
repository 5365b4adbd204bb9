// Which tokens may come next, by a request's callback and its min_tokens.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/task.h"

namespace warpfuse {

class Masker {
 public:
  // `task` must outlive this.
  explicit Masker(const Task& task);

  // False if the callback allows no token. Throws what that throws, or std::invalid_argument if the
  // bans leave nothing.
  bool update(std::span<const int32_t> output);

  // The allowed tokens that have no ban.
  std::span<const uint32_t> allowed() const { return allowed_; }

 private:
  bool allows_any() const;
  void ban(int32_t token);

  const Task& task_;
  std::vector<uint32_t> allowed_;
  std::vector<uint32_t> with_stop_tokens_;
};

}  // namespace warpfuse
