// From the words that a packed matrix has for a type with subscales to its scales in FP32.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/common/packed_matrix.h"
#include "cuda/common/ptx/shared.cuh"

namespace warpfuse::cuda {

// weight = level × scale - minimum, as scale_at() gives them
struct StepScale {
  float scale, minimum;
};

// Exact for a factor in FP16. In the low bits of 2²³ a byte needs no conversion, which is slow.
__device__ __forceinline__ float times_byte(float factor, uint32_t word, int byte) {
  const float biased = __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte));
  return fmaf(biased, factor, -0x1p23F * factor);
}

// Of one output, in one MMA step of a block.
template <QuantType kType>
__device__ __forceinline__ StepScale step_scale(uint32_t subscales, GroupScale group, int step) {
  constexpr QuantTraits kTraits = traits_of(kType);
  const auto own_byte = static_cast<int8_t>(subscales >> 8 * step);
  if constexpr (kTraits.scales == ScaleKind::kAffine) {
    const auto [d, dmin] = unpack_pair<__half>(group.word);
    if constexpr (block_subscales(kType) == 4) {
      return {times_byte(d, subscales, step & 2), times_byte(dmin, subscales, step | 1)};
    } else {
      constexpr uint32_t kNibbles = 0x0f0f0f0f;
      return {times_byte(d, subscales & kNibbles, step),
              times_byte(dmin, subscales >> 4 & kNibbles, step)};
    }
  } else if constexpr (kTraits.scales == ScaleKind::kSigned) {
    return {group.scale() * own_byte, 0};
  } else {
    // Sign-extended, then moved to the low bits of the exponent and the top of the mantissa.
    const float tiny = __uint_as_float(own_byte << 20 & 0x87f00000U);
    return {__uint_as_float(group.word) * (tiny * 0x1p120F), 0};
  }
}

// The words of a lane's pair of outputs in one block.
template <QuantType kType>
struct SubscaleWords {
  static constexpr int kSets = most_scale_sets(kType);

  // `first` and `last` are the lane's addresses in the block's first and last set.
  __device__ __forceinline__ static void load(uint2* words, uint32_t first, uint32_t last) {
    words[0] = ptx::load_shared_pair(first);
    words[1] = ptx::load_shared_pair(first + kScaleSetBytes);
    if constexpr (kSets > 2) words[2] = ptx::load_shared_pair(last);
  }

  __device__ __forceinline__ static StepScale scale(const uint2* words, int output, int step) {
    const auto own = [&](int set) { return output == 0 ? words[set].x : words[set].y; };
    return step_scale<kType>(own(0), {own(step < kBlockSteps / 2 ? 1 : kSets - 1)}, step);
  }
};

}  // namespace warpfuse::cuda
