// The decode kernel's shared memory. The ring's buffers follow it.
#pragma once

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

inline constexpr int kFewestRingBuffers = 2;
inline constexpr int kMaxRingBuffers = 12;

// An MMA's N: rows are its B operand, and a batch is cut into tiles of so many.
inline constexpr int kMmaRows = 8;

// A warp's queue of activations in a batch.
inline constexpr int kQueueBytes = kDecodeRows * kBlockRowBytes;

// Row tiles whose sums the warps add up at once.
inline constexpr int kReducedRowTiles = 2;

// A pass's rows of one sequence touch at most this many blocks of the cache.
inline constexpr int kMaxFreshBlocks = kDecodeRows / kBlockRows + 1;

struct DecodeShared {
  Op ops[2];  // this one and the next
  Row rows[kDecodeRows];
  float2 norm_sums[kWorkerWarps];

  // mbarriers
  uint64_t full[kMaxRingBuffers];
  uint64_t empty[kMaxRingBuffers];
  uint64_t with_helper;
  uint64_t finished;

  int past_deadline;
  int mailbox_set;
  bool last_barrier_passed;

  union alignas(kBlockRowBytes) Batch {
    std::byte queues[kWorkerWarps][kQueueBytes];
    // Padded across banks.
    float2 sums[kReducedRowTiles][kWorkerWarps][kMmaRows][kGroupTiles * kTilePairs + 2];
  };
  struct Attention {
    float outputs[kWorkerWarps][kItemHeads][kMaxHeadSize + 8];  // padded across banks
    float2 sums[kItemHeads][kWorkerWarps];
  };
  template <int kBytes>
  using FreshBlocks = std::byte[kMaxFreshBlocks][2 * kMaxHeadSize / kBlockColumns][kBytes];
  struct Fp8Blocks {
    FreshBlocks<kBlockElements> fresh;
    std::byte dequantized[kWorkerWarps][kBlockBytes];
  };
  struct Work {
    // The epilogue warp may still be reading these when the workers start on the next op.
    float2 one_row_sums[2][kWorkerWarps][kGroupTiles * kTilePairs];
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
inline constexpr size_t kOneRowInputOffset = offsetof(DecodeShared, work.attention);

// The one-row kernel needs no more than this, and that input.
inline constexpr size_t kOneRowSharedBytes =
    offsetof(DecodeShared, work) + sizeof(DecodeShared::Work);

static_assert(sizeof(DecodeShared) + 3 * kPlainBufferBytes <= 99 * 1024,
              "the smallest GPUs get 3 buffers in 16 bits, and so at least 2 with scales");

#ifdef __CUDACC__
__device__ __forceinline__ DecodeShared& decode_shared() {
  extern __shared__ DecodeShared shared_memory[];
  return shared_memory[0];
}
#endif

}  // namespace warpfuse::cuda
