// Top-k and top-p without sorting: a radix search for the lowest score that stays.
#pragma once

#include "cuda/sampling/team.cuh"

namespace warpfuse::cuda {

// One CTA's histogram. Shared memory adds only 32 bits natively, so a sum is kept in halves.
struct SharedHistogram {
  uint32_t low[kDigitBins];
  uint32_t high[kDigitBins];

  __device__ void clear() {
    for (int bin = threadIdx.x; bin < kDigitBins; bin += kTeamThreads) low[bin] = high[bin] = 0;
    __syncthreads();
  }

  __device__ void add(int bin, uint64_t weight) {
    const uint32_t part = weight;
    const uint32_t carry = atomicAdd(low + bin, part) > ~part;
    if (const uint32_t rest = (weight >> 32) + carry; rest != 0) atomicAdd(high + bin, rest);
  }

  __device__ void add_to(uint64_t* bins) const {
    __syncthreads();
    for (int bin = threadIdx.x; bin < kDigitBins; bin += kTeamThreads) {
      const uint64_t weight = static_cast<uint64_t>(high[bin]) << 32 | low[bin];
      if (weight != 0) atomic_add(bins[bin], weight);
    }
  }
};

struct Crossing {
  uint32_t bin;
  uint64_t remaining;  // of the limit, after the higher bins
};

// Going down from the highest bin, where the running sum reaches `limit_for(total)`.
template <class LimitFor>
__device__ __forceinline__ Crossing find_crossing(const uint64_t* bins, LimitFor limit_for) {
  constexpr int kThreadBins = kDigitBins / kTeamThreads;
  __shared__ uint64_t warp_sums[kTeamWarps];
  __shared__ Crossing crossing;

  // Each thread adds up its bins
  const uint32_t top = kDigitBins - 1 - threadIdx.x * kThreadBins;
  uint64_t weights[kThreadBins];
  uint64_t own = 0;
#pragma unroll
  for (int i = 0; i < kThreadBins; ++i) own += weights[i] = bins[top - i];

  // Scan over the warp, and then over the warps
  const uint64_t running = inclusive_scan(own);
  if (lane_index() == 31) warp_sums[warp_index()] = running;
  if (threadIdx.x == 0) crossing = {};  // stays only if there is no weight at all
  __syncthreads();

  uint64_t higher = running - own;
  uint64_t total = 0;
#pragma unroll
  for (int warp = 0; warp < kTeamWarps; ++warp) {
    total += warp_sums[warp];
    if (warp < warp_index()) higher += warp_sums[warp];
  }

  // One thread has the bin
  const uint64_t limit = limit_for(total);
#pragma unroll
  for (int i = 0; i < kThreadBins; ++i) {
    if (higher < limit && higher + weights[i] >= limit) crossing = {top - i, limit - higher};
    higher += weights[i];
  }
  __syncthreads();
  return crossing;
}

// The lowest key for which the higher keys weigh less than `limit_for(total weight)`.
// `for_each_score(visit)` covers this CTA's tokens.
template <class ForEachScore, class Weigh, class LimitFor>
__device__ __forceinline__ uint32_t find_threshold(Team& team, SharedHistogram& histogram,
                                                   uint64_t (&bins)[kDigits][kDigitBins],
                                                   ForEachScore for_each_score, Weigh weigh,
                                                   LimitFor limit_for) {
  static_assert(kDigits * kDigitBits >= 32);
  uint32_t threshold = 0;
  uint32_t known = 0;  // mask of the threshold's known bits
  uint64_t remaining = 0;
#pragma unroll 1
  for (int digit = 0; digit < kDigits; ++digit) {
    const int shift = max(32 - (digit + 1) * kDigitBits, 0);
    histogram.clear();
    for_each_score([&](int, float score) {
      const uint32_t key = key_of(score);
      if ((key & known) != threshold) return;
      if (const uint64_t weight = weigh(score); weight != 0) {
        histogram.add((key & ~known) >> shift, weight);
      }
    });
    histogram.add_to(bins[digit]);
    team.sync();
    const Crossing crossing = find_crossing(
        bins[digit], [&](uint64_t total) { return digit == 0 ? limit_for(total) : remaining; });
    threshold |= crossing.bin << shift;
    known = ~0U << shift;
    remaining = crossing.remaining;
  }
  return threshold;
}

}  // namespace warpfuse::cuda
