// The decode kernel's shared memory. The ring's slots follow it.
#pragma once

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

inline constexpr int kMaxRingSlots = 12;

// Rows in the B operand of one MMA.
inline constexpr int kBandRows = 8;

// In a batch: the tiles that share each load of the activations, and a warp's queue of those.
inline constexpr int kBatchGroupTiles = 4;
inline constexpr int kQueueBytes = kPassRows * kLineBytes;

// A pass's rows of one sequence touch at most this many blocks of the cache.
inline constexpr int kMaxFreshBlocks = kPassRows / kBlockRows + 1;

struct DecodeShared {
  Op ops[2];  // this one and the next
  Row rows[kPassRows];
  float2 norm_sums[kWorkerWarps];
  uint64_t filled[kMaxRingSlots];  // mbarriers
  uint64_t emptied[kMaxRingSlots];
  int mailbox_set;
  bool finished;

  struct alignas(kLineBytes) Solo {
    float2 sums[kWorkerWarps][kWorkerThreads];
    std::byte input[kLineBytes];  // goes on for as long as the model's widest
  };
  struct Batch {
    std::byte queues[kWorkerWarps][kQueueBytes];
    float2 sums[kWorkerWarps][kBandRows][kBatchGroupTiles * kTilePairs + 2];  // padded across banks
  };
  struct Attention {
    float outputs[kWorkerWarps][kItemHeads][kMaxHeadSize + 8];  // padded across banks
    float2 sums[kItemHeads][kWorkerWarps];
  };
  union {
    Solo solo;
    Batch batch;
    Attention attention;
    std::byte fresh_blocks[kMaxFreshBlocks][2 * kMaxHeadSize / kBlockColumns][kBlockBytes];
  };
};

static_assert(sizeof(DecodeShared) + 3 * kSlotBytes <= 99 * 1024, "the smallest GPUs get 3 slots");

}  // namespace warpfuse::cuda
