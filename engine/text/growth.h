// A bound on what a component makes of a text. Its steps compound, so a few dozen that each double
// the text would exhaust memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "core/error.h"

namespace warpfuse {

class GrowthLimit {
 public:
  static constexpr size_t kFactor = 32;
  static constexpr size_t kAllowance = 256;  // bytes, for a prefix on a short text

  // `component` must outlive the limit. BPE keeps its positions in 32 bits.
  GrowthLimit(std::string_view component, size_t original)
      : component_(component),
        original_(original),
        most_(std::min<size_t>(original * kFactor + kAllowance, UINT32_MAX - 1)) {}

  // Throws std::invalid_argument. A step calls it as its result grows.
  void check(size_t bytes) const {
    if (bytes <= most_) return;
    fail<std::invalid_argument>("the tokenizer's ", component_, " grows a text of ", original_,
                                " bytes beyond the limit of ", most_,
                                "; correct its steps in tokenizer.json");
  }

 private:
  std::string_view component_;
  size_t original_;
  size_t most_;
};

}  // namespace warpfuse
