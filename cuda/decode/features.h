// The decode kernel is compiled for a few sets of features, and a plan takes the first that has all
// it needs. Each op's code costs the others registers, so common models leave the rare ones out.
#pragma once

#include <span>

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

enum Feature : unsigned {
  kHeadsTo128 = 1U << 0,  // every set has heads up to 64
  kHeadsTo512 = 1U << 1,
  kFp8Cache = 1U << 2,
  kInputOrder = 1U << 3,  // GPTQ's act-order, which needs a GatherOp
  kOutputGate = 1U << 4,
  kRecurrence = 1U << 5,
  kPostNorm = 1U << 6,
  kAllFeatures = (1U << 7) - 1,
};

// Each entry costs every user build time, for each type of operand and each form of the kernel.
inline constexpr unsigned kFeatureSets[] = {0, kHeadsTo128, kAllFeatures};

WARPFUSE_HOST_DEVICE constexpr int most_head_chunks(unsigned features) {
  return (features & kHeadsTo512) != 0 ? kMaxHeadChunks : (features & kHeadsTo128) != 0 ? 2 : 1;
}

// An index into kFeatureSets.
size_t feature_set_for(std::span<const Op> ops);
size_t feature_set_for(const AttentionOp& op);

// Calls `visit.operator()<kFeatures>()` for the set at an index.
template <size_t kIndex = 0, class Visitor>
void with_feature_set(size_t index, Visitor visit) {
  if (index == kIndex) return visit.template operator()<kFeatureSets[kIndex]>();
  if constexpr (kIndex + 1 < std::size(kFeatureSets)) with_feature_set<kIndex + 1>(index, visit);
}

// On sm_90 the other warps can pass registers to the workers, if an idle one makes them a
// warpgroup. That costs one row 1%, so only the forms that would spill without it do so.
struct RegisterSplit {
  int workers = 0, others = 0;

  WARPFUSE_HOST_DEVICE constexpr int threads() const {
    return 32 * (kWatchdogWarp + (workers == 0 ? 1 : 2));
  }
};

inline constexpr RegisterSplit kFewRowsRegisters{216, 72};

WARPFUSE_HOST_DEVICE constexpr RegisterSplit one_row_registers(unsigned features) {
  return features == kAllFeatures ? RegisterSplit{200, 104} : RegisterSplit{};
}

// The kernel's forms.
const void* one_row_kernel(DType dtype, size_t feature_set);
const void* few_rows_kernel(DType dtype, size_t feature_set);
const void* sm80_batch_kernel(DType dtype, size_t feature_set);

}  // namespace warpfuse::cuda
