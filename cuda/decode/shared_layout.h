// The decode kernel's shared memory. The ring's slots follow it.
#pragma once

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

inline constexpr int kFewestRingSlots = 2;
inline constexpr int kMaxRingSlots = 12;

// Rows in the B operand of one MMA.
inline constexpr int kBandRows = 8;

// Tiles that are finished together, a pair to a lane. In a batch they also share the activations.
inline constexpr int kGroupTiles = 32 / kTilePairs;

// A warp's queue of activations in a batch.
inline constexpr int kQueueBytes = kPassRows * kLineBytes;

// Bands whose sums the warps add up at once.
inline constexpr int kExchangedBands = 2;

// A pass's rows of one sequence touch at most this many blocks of the cache.
inline constexpr int kMaxFreshBlocks = kPassRows / kBlockRows + 1;

struct DecodeShared {
  Op ops[2];  // this one and the next
  Row rows[kPassRows];
  float2 norm_sums[kWorkerWarps];
  uint64_t filled[kMaxRingSlots];  // mbarriers
  uint64_t emptied[kMaxRingSlots];
  uint64_t meeting;
  uint64_t finished;
  int past_deadline;
  int mailbox_set;
  bool courier_dismissed;

  union alignas(kLineBytes) Batch {
    std::byte queues[kWorkerWarps][kQueueBytes];
    // Padded across banks.
    float2 sums[kExchangedBands][kWorkerWarps][kBandRows][kGroupTiles * kTilePairs + 2];
  };
  struct Attention {
    float outputs[kWorkerWarps][kItemHeads][kMaxHeadSize + 8];  // padded across banks
    float2 sums[kItemHeads][kWorkerWarps];
  };
  template <int kBytes>
  using FreshBlocks = std::byte[kMaxFreshBlocks][2 * kMaxHeadSize / kBlockColumns][kBytes];
  struct Fp8Blocks {
    FreshBlocks<kBlockElements> fresh;
    std::byte widened[kWorkerWarps][kBlockBytes];
  };
  struct Work {
    // The finisher may still be reading these when the workers start on the next op.
    float2 solo_sums[2][kWorkerWarps][kGroupTiles * kTilePairs];
    union {
      Attention attention;
      FreshBlocks<kBlockBytes> fresh_blocks;
      Fp8Blocks fp8_blocks;
    };
  };
  union {
    Batch batch;  // of a Linear
    Work work;    // of everything else
  };
};

// One row's input shares attention's memory, and may go on past the struct's end.
inline constexpr size_t kSoloInputOffset = offsetof(DecodeShared, work.attention);

// The solo kernel needs no more than this, and that input.
inline constexpr size_t kSoloSharedBytes =
    offsetof(DecodeShared, work) + sizeof(DecodeShared::Work);

static_assert(sizeof(DecodeShared) + 3 * kPlainSlotBytes <= 99 * 1024,
              "the smallest GPUs get 3 slots in 16 bits, and so at least 2 with scales");

}  // namespace warpfuse::cuda
