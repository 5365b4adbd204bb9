// The decode kernel's shared memory. The ring's buffers follow it.
#pragma once

#include "cuda/common/target.h"
#include "cuda/decode/schedule.h"
#include "cuda/recurrence/delta_shared.h"

namespace warpfuse::cuda {

inline constexpr int kFewestRingBuffers = 2;
inline constexpr int kMaxRingBuffers = 12;

// An MMA's N: rows are its B operand, and a batch is cut into tiles of so many.
inline constexpr int kMmaRows = 8;

// What the layout has room for. A fresh token is one whose key and value the current pass makes.
// Attention reads those from a copy in shared memory, since they may not be in the cache yet.
struct DecodeLimits {
  int batch_rows;    // of a pass of sm80_batch.cu
  int head_chunks;   // of a head
  int fresh_chunks;  // of one KV head's fresh keys and values
  size_t shared_bytes;

  WARPFUSE_HOST_DEVICE static constexpr DecodeLimits of(bool sm75) {
    return sm75 ? DecodeLimits{kDecodeRows / 2, 2, 64, 64 << 10}
                : DecodeLimits{kDecodeRows, kMaxHeadChunks, 128, 99 << 10};
  }

  // So a pass of the persistent kernel takes at most this many rows of one sequence.
  constexpr int fresh_tokens(const CacheLayout& layout) const {
    return fresh_chunks / (2 * layout.head_chunks);
  }
};

template <bool kSm75>
struct SharedLayout {
  static constexpr DecodeLimits kLimits = DecodeLimits::of(kSm75);
  static_assert(kLimits.fresh_tokens({.head_chunks = kLimits.head_chunks}) >= kMmaRows);

  static constexpr int kBatchRows = kLimits.batch_rows;
  static constexpr int kReducedRowTiles = kBatchRows / kMmaRows / 2;  // added up at once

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
    std::byte inputs[kWorkerWarps][kBatchRows * kBlockRowBytes];
    RowTileSums sums[kReducedRowTiles];
  };
  struct alignas(kBlockRowBytes) Attention {
    std::byte queries[kLimits.head_chunks][kItemHeads][kBlockRowBytes];
    std::byte fresh[kLimits.fresh_chunks][kBlockRowBytes];  // [token][chunk][key, value]
    uint32_t zeros[kBlockRowBytes / 4];
    uint4 probabilities[kWorkerWarps][32];
    float2 sums[kItemHeads][kWorkerWarps + 2];  // the maximum and the sum, padded across banks
    std::byte dequantized[kWorkerWarps][kBlockBytes];  // last, since only a cache in FP8 needs it
  };
  static_assert(sizeof(DeltaShared) <= offsetof(Attention, dequantized), "see mailbox_bytes()");
  struct Work {
    // The epilogue warp may still be reading these when the workers start on the next op.
    float2 one_row_sums[2][kWorkerWarps][kGroupTiles * kTilePairs];
    union {
      Attention attention;
      DeltaShared delta;
    };
  };
  union {
    Batch batch;                     // of a Linear
    RowTileSums few_rows_sums;       // of a Linear
    int expert_counts[kMaxExperts];  // in batch_experts.cu
    Work work;                       // of everything else
  };

  // The kernels with mailboxes need no more than this, and their inputs.
  static constexpr size_t mailbox_bytes(bool fp8_cache) {
    return offsetof(SharedLayout, work.attention.dequantized) +
           (fp8_cache ? sizeof(Attention::dequantized) : 0);
  }
  static constexpr size_t batch_bytes() { return offsetof(SharedLayout, batch) + sizeof(Batch); }
};

// The two layouts differ only from the union on.
using DecodeShared = SharedLayout<kCompiledForSm75>;

// One row's input shares attention's memory, and may go on past the struct's end.
inline constexpr size_t kOneRowInputOffset = offsetof(DecodeShared, work.attention);

// So do the inputs of a few rows, each padded across banks.
inline constexpr size_t kFewRowsInputOffset =
    offsetof(DecodeShared, few_rows_sums) + sizeof(DecodeShared::RowTileSums);
WARPFUSE_HOST_DEVICE constexpr int input_row_bytes(int iterations) {
  return iterations * kIterationInputBytes + 16;
}

inline constexpr int kLargestBufferBytes = kPlainBufferBytes * 5 / 4;  // with the most scales
static_assert(sizeof(SharedLayout<false>) + kFewestRingBuffers * kLargestBufferBytes <=
              DecodeLimits::of(false).shared_bytes);
static_assert(SharedLayout<true>::mailbox_bytes(false) + kFewestRingBuffers * kLargestBufferBytes <=
              DecodeLimits::of(true).shared_bytes);

#ifdef __CUDACC__
__device__ __forceinline__ DecodeShared& decode_shared() {
  extern __shared__ DecodeShared shared_memory[];
  return shared_memory[0];
}
#endif

}  // namespace warpfuse::cuda
