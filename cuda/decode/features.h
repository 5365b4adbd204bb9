// The decode kernel is compiled for a few sets of features, and a plan takes the first that has all
// it needs. Each op's code costs the others registers, so common models leave the rare ones out.
#pragma once

#include <span>

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

enum Feature : unsigned {
  kHeadsTo64 = 1U << 0,
  kHeadsTo128 = 1U << 1,
  k16BitCache = 1U << 2,
  kFp8Cache = 1U << 3,
  kInputOrder = 1U << 4,  // GPTQ's act-order, which needs a GatherOp
};

// Each entry costs every user build time, for each type of operand and each form of the kernel.
inline constexpr unsigned kFeatureSets[] = {
    kHeadsTo64 | k16BitCache,
    kHeadsTo128 | k16BitCache,
    kHeadsTo64 | kHeadsTo128 | k16BitCache | kFp8Cache | kInputOrder,
};

// An index into kFeatureSets.
size_t feature_set_for(std::span<const Op> ops);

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
  return (features & kFp8Cache) == 0 ? RegisterSplit{} : RegisterSplit{200, 104};
}

// The kernel's forms.
const void* one_row_kernel(DType dtype, size_t feature_set);
const void* few_rows_kernel(DType dtype, size_t feature_set);
const void* sm80_batch_kernel(DType dtype, size_t feature_set);

}  // namespace warpfuse::cuda
