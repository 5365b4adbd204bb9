// The threshold behind top-k and top-p.
#pragma once

#include <cstdint>
#include <span>

namespace warpfuse::cpu {

struct Candidate {
  float score;      // finite
  uint64_t weight;  // 1 for top-k, the mass for top-p
};

// Both give the lowest score such that the strictly higher ones weigh less than `limit`, which is
// at least 1. There must be a candidate, and all are overwritten.
float cutoff_by_sorting(std::span<Candidate> candidates, uint64_t limit);
float cutoff_by_radix(std::span<Candidate> candidates, uint64_t limit);  // in linear time

}  // namespace warpfuse::cpu
