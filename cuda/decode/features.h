// The decode kernel is compiled for a few sets of features, and a plan takes the first that has all
// it needs. Each op's code costs the others registers, so common models leave the rare ones out.
#pragma once

#include <span>

#include "cuda/common/target.h"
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
  kSinks = 1U << 7,
  kStoredTypes = 1U << 8,  // MXFP4 experts need only kExperts
  kDenseFeatures = (1U << 9) - 1,
  kExperts = 1U << 9,
};

// Each entry costs every user build time, for each type of operand and each form of the kernel.
inline constexpr unsigned kFeatureSets[] = {0, kHeadsTo128, kDenseFeatures};

// Only the form for one row runs experts.
inline constexpr unsigned kExpertFeatureSets[] = {kExperts | kHeadsTo128 | kSinks,
                                                  kExperts | kDenseFeatures};

// A set without what the target cannot run. Shared memory on sm_75 is too small for three features,
// and load() refuses a plan that needs them.
template <unsigned kFeatures>
inline constexpr unsigned kOnTarget =
    kCompiledForSm75 ? kFeatures & ~(kHeadsTo512 | kFp8Cache | kRecurrence) : kFeatures;

WARPFUSE_HOST_DEVICE constexpr int most_head_chunks(unsigned features) {
  return (features & kHeadsTo512) != 0 ? kMaxHeadChunks : (features & kHeadsTo128) != 0 ? 2 : 1;
}

WARPFUSE_HOST_DEVICE constexpr unsigned stored_types(unsigned features) {
  return (features & kStoredTypes) != 0 ? kAllStored : 0U;
}

unsigned features_of(std::span<const Op> ops);
unsigned features_of(const AttentionOp& op);

// Calls `visit.operator()<kFeatures>()` with the first of `kSets` that has all that is needed.
template <const auto& kSets = kFeatureSets, size_t kIndex = 0, class Visitor>
void with_feature_set(unsigned needed, Visitor visit) {
  if constexpr (kIndex + 1 < std::size(kSets)) {
    if ((needed & ~kSets[kIndex]) != 0) return with_feature_set<kSets, kIndex + 1>(needed, visit);
  }
  visit.template operator()<kSets[kIndex]>();
}

// On sm_90 the other warps can pass registers to the workers, if an idle warp fills up their
// warpgroup. That slows one row by 1%, so only the forms that would spill without it do so.
struct RegisterSplit {
  int workers = 0, others = 0;

  WARPFUSE_HOST_DEVICE constexpr int threads() const {
    return 32 * (kWatchdogWarp + (workers == 0 ? 1 : 2));
  }
};

inline constexpr RegisterSplit kFewRowsRegisters{216, 72};

WARPFUSE_HOST_DEVICE constexpr RegisterSplit one_row_registers(unsigned features) {
  return (features & kDenseFeatures) == kDenseFeatures ? RegisterSplit{208, 88} : RegisterSplit{};
}

struct KernelForm {
  const void* kernel;
  int threads;
};

KernelForm one_row_kernel(DType dtype, unsigned needed);
KernelForm one_row_experts_kernel(DType dtype, unsigned needed);
KernelForm few_rows_kernel(DType dtype, unsigned needed);
KernelForm sm80_batch_kernel(DType dtype, unsigned needed);

}  // namespace warpfuse::cuda
