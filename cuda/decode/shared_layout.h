// The decode kernel's shared memory. The ring's buffers follow it.
#pragma once

#include "cuda/decode/schedule.h"
#include "cuda/recurrence/delta_shared.h"

namespace warpfuse::cuda {

inline constexpr int kFewestRingBuffers = 2;
inline constexpr int kMaxRingBuffers = 12;

// An MMA's N: rows are its B operand, and a batch is cut into tiles of so many.
inline constexpr int kMmaRows = 8;

// Row tiles whose sums the warps add up at once.
inline constexpr int kReducedRowTiles = 2;

// Attention has room for this many head chunks of the keys and values that a pass makes.
inline constexpr int kFreshChunks = 128;

// So a pass of the persistent kernel takes at most this many rows of one sequence.
constexpr int most_fresh_tokens(const CacheLayout& layout) {
  return kFreshChunks / (2 * layout.head_chunks);
}

static_assert(most_fresh_tokens({.head_chunks = kMaxHeadChunks}) >= kMmaRows);

struct DecodeShared {
  Op ops[2];  // this one and the next
  Row rows[kDecodeRows];
  float2 norm_sums[2][kWorkerWarps];

  // mbarriers
  uint64_t full[kMaxRingBuffers];
  uint64_t empty[kMaxRingBuffers];
  uint64_t with_helper;
  uint64_t finished;
  uint64_t routed, route_read;  // for `chosen_experts`

  int past_deadline;
  int mailbox_set;
  bool last_barrier_passed;
  uint16_t chosen_experts[kMaxChosenExperts];  // by rank, on their way to the loader

  // Of a group of tiles: [chain][row][pair], padded across banks.
  using RowTileSums = float2[kWorkerWarps][kMmaRows][kGroupTiles * kTilePairs + 2];
  union alignas(kBlockRowBytes) Batch {
    std::byte inputs[kWorkerWarps][kDecodeRows * kBlockRowBytes];
    RowTileSums sums[kReducedRowTiles];
  };
  struct alignas(kBlockRowBytes) Attention {
    std::byte queries[kMaxHeadChunks][kItemHeads][kBlockRowBytes];
    std::byte fresh[kFreshChunks][kBlockRowBytes];  // [token][chunk][key, value]
    uint32_t zeros[kBlockRowBytes / 4];
    uint4 weights[kWorkerWarps][32];
    float2 sums[kItemHeads][kWorkerWarps + 2];  // the maximum and the sum, padded across banks
    std::byte dequantized[kWorkerWarps][kBlockBytes];  // last, since only a cache in FP8 needs it
  };
  struct Work {
    // The epilogue warp may still be reading these when the workers start on the next op.
    float2 one_row_sums[2][kWorkerWarps][kGroupTiles * kTilePairs];
    union {
      Attention attention;
      DeltaShared delta;
    };
  };
  union {
    Batch batch;                // of a Linear
    RowTileSums few_rows_sums;  // of a Linear
    Work work;                  // of everything else
  };
};

// One row's input shares attention's memory, and may go on past the struct's end.
inline constexpr size_t kOneRowInputOffset = offsetof(DecodeShared, work.attention);

// So do the inputs of a few rows, each padded across banks.
inline constexpr size_t kFewRowsInputOffset =
    offsetof(DecodeShared, few_rows_sums) + sizeof(DecodeShared::RowTileSums);
WARPFUSE_HOST_DEVICE constexpr int input_row_bytes(int iterations) {
  return iterations * kIterationInputBytes + 16;
}

// The kernels with mailboxes need no more than this, and their inputs.
constexpr size_t mailbox_shared_bytes(bool fp8_cache) {
  return offsetof(DecodeShared, work.attention.dequantized) +
         (fp8_cache ? sizeof(DecodeShared::Attention::dequantized) : 0);
}

inline constexpr size_t kLeastSharedBytes = 99 * 1024;
static_assert(sizeof(DecodeShared) + 3 * kPlainBufferBytes <= kLeastSharedBytes,
              "the smallest GPUs get 3 buffers in 16 bits, and so at least 2 with scales");

#ifdef __CUDACC__
__device__ __forceinline__ DecodeShared& decode_shared() {
  extern __shared__ DecodeShared shared_memory[];
  return shared_memory[0];
}
#endif

}  // namespace warpfuse::cuda
