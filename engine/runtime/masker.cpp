#include "runtime/masker.h"

#include <algorithm>
#include <stdexcept>

#include "core/error.h"
#include "model/token_mask.h"

namespace warpfuse {

Masker::Masker(const Task& task)
    : task_(task),
      allowed_(ceil_div(task.vocab_size, kMaskWordBits)),
      with_stop_tokens_(allowed_) {}

bool Masker::update(std::span<const int32_t> output) {
  std::ranges::fill(allowed_, task_.mask ? 0U : ~0U);
  if (task_.mask) task_.mask(output, allowed_);
  if (task_.vocab_size % kMaskWordBits != 0) allowed_.back() &= mask_bit(task_.vocab_size) - 1;
  if (!allows_any()) return false;

  for (const auto& [token, bias] : task_.biases) {
    if (bias == kBanned) ban(token);
  }
  if (!allows_any()) {
    fail<std::invalid_argument>("after ", output.size(),
                                " tokens, logit_bias bans every token that ",
                                "the request's constraint allows; ban fewer");
  }
  if (std::ssize(output) >= task_.min_tokens) return true;

  // An output that can only end does so, however short it is.
  with_stop_tokens_ = allowed_;
  for (const int32_t token : task_.banned_early) ban(token);
  if (!allows_any()) allowed_.swap(with_stop_tokens_);
  return true;
}

void Masker::ban(int32_t token) { allowed_[token / kMaskWordBits] &= ~mask_bit(token); }

bool Masker::allows_any() const {
  return std::ranges::any_of(allowed_, [](uint32_t word) { return word != 0; });
}

}  // namespace warpfuse
