// The decode kernel's shared memory. The ring's slots follow it.
#pragma once

#include "cuda/decode/schedule.h"
#include "cuda/stages/norm.cuh"

namespace warpfuse::cuda {

inline constexpr int kMaxRingSlots = 12;

// Rows in the B operand of one MMA.
inline constexpr int kBandRows = 8;

// A Linear's activations: whole rows if they fit, or else a short queue for each warp.
inline constexpr int kQueueBytes = kPassRows * kLineBytes;
inline constexpr int kResidentRowPadding = 16;  // puts rows in different banks
inline constexpr int kActivationBytes = kWorkerWarps * kQueueBytes + 4 * kResidentRowPadding;

// A pass's rows of one sequence touch at most this many blocks of the cache.
inline constexpr int kMaxFreshBlocks = kPassRows / kBlockRows + 1;

struct alignas(128) DecodeShared {
  union {
    struct {
      std::byte activations[kActivationBytes];
      float2 sums[kWorkerWarps][kBandRows][kGroupTiles * kTilePairs + 2];  // padded across banks
    } linear;
    std::byte fresh_blocks[kMaxFreshBlocks][2 * kMaxHeadSize / kBlockColumns][kBlockBytes];
    struct {
      float outputs[kWorkerWarps][kItemHeads][kMaxHeadSize + 8];  // padded across banks
      float2 sums[kWorkerWarps][kItemHeads];
    } attention;
  };
  Op ops[2];  // this one and the next
  Row rows[kPassRows];
  float2 norm_sums[kNormWarps];
  uint64_t filled[kMaxRingSlots];  // mbarriers
  uint64_t emptied[kMaxRingSlots];
  bool finished;
};

static_assert(kNormThreads == kWorkerThreads);
static_assert(sizeof(DecodeShared) + 3 * kSlotBytes <= 99 * 1024, "the smallest GPUs get 3 slots");

}  // namespace warpfuse::cuda
