// Seeded prompts, for the commands that run a model without a text.
#pragma once

#include <warpfuse/engine.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "core/math.h"

namespace warpfuse::cli {

// A higher `count` adds prompts, and leaves the first ones as they are.
inline std::vector<Prompt> random_prompts(int count, int tokens, int vocab_size, uint64_t seed) {
  std::vector<Prompt> prompts;
  uint64_t random = mix_bits(seed);
  for (int index = 0; index < count; ++index) {
    TokenIds ids(tokens);
    for (int32_t& id : ids) {
      random = mix_bits(random);
      id = static_cast<int32_t>(random % vocab_size);
    }
    prompts.emplace_back(std::move(ids));
  }
  return prompts;
}

}  // namespace warpfuse::cli
