// A set of allowed tokens, as a bit each, and the biases by which a sampler obeys it.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "model/sampling.h"

namespace warpfuse {

inline constexpr int kMaskWordBits = 32;
inline constexpr float kBanned = -std::numeric_limits<float>::infinity();

constexpr uint32_t mask_bit(size_t token) { return 1U << token % kMaskWordBits; }

// Writes the bias of every token.
inline void write_masked_biases(std::span<const uint32_t> allowed,
                                std::span<const TokenBias> biases, std::span<float> table) {
  for (size_t token = 0; token < table.size(); ++token) {
    const size_t word = token / kMaskWordBits;
    table[token] = word < allowed.size() && (allowed[word] & mask_bit(token)) != 0 ? 0 : kBanned;
  }
  for (const auto& [token, bias] : biases) table[token] += bias;
}

}  // namespace warpfuse
