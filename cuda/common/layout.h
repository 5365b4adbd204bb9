// Where each element of a packed matrix and of the KV cache lies.
//
// Both are made of one unit, the block: 16 rows of 64 elements, whose groups of 8 elements are
// shuffled by the row number. In 16 bits that is the tensor cores' 128-byte swizzle, so a block
// that is copied to shared memory as plain bytes suits both ldmatrix and wgmma.
#pragma once

#include <bit>
#include <cstddef>

#include "core/math.h"
#include "model/batch.h"

namespace warpfuse::cuda {

inline constexpr int kBlockRows = 16;
inline constexpr int kBlockColumns = 64;
inline constexpr int kBlockSteps = kBlockColumns / 16;  // of an MMA
inline constexpr int kBlockElements = kBlockRows * kBlockColumns;
inline constexpr int kBlockBytes = 2 * kBlockElements;    // in 16 bits
inline constexpr int kBlockRowBytes = 2 * kBlockColumns;  // one row of a block, in 16 bits
inline constexpr int kStepBytes = kBlockRowBytes / kBlockSteps;

// `row` may pass 16: blocks that follow each other form one taller block.
WARPFUSE_HOST_DEVICE constexpr int index_in_block(int row, int column) {
  return row * kBlockColumns + (column ^ (row % 8 * 8));
}

// A matrix is a run of tiles, and a tile is an MMA's M: 16 outputs by all inputs, as a run of
// blocks. Outputs 2p and 2p + 1 form a pair. They lie 8 rows apart, where one thread of an MMA
// holds both.
inline constexpr int kTilePairs = kBlockRows / 2;

WARPFUSE_HOST_DEVICE constexpr size_t index_in_matrix(int output, int input, int blocks_per_tile) {
  const size_t block =
      static_cast<size_t>(output / kBlockRows) * blocks_per_tile + input / kBlockColumns;
  const int row = output % kBlockRows / 2 + output % 2 * kTilePairs;
  return block * kBlockElements + index_in_block(row, input % kBlockColumns);
}

// Sends the rows of a checkpoint's tensor to outputs, so that what an epilogue combines is a pair.
struct RowOrder {
  int first = 0;        // the output of row 0
  int stride = 1;       // 2 interleaves gate and up
  int head_size = 0;    // if set, the rows are heads,
  int rotary_span = 0;  // in each of which elements i and i + span / 2 become a pair
  int gated_heads = 0;  // if set, every other one is a gate. Those go last, and as they are

  WARPFUSE_HOST_DEVICE constexpr int output_of(int row) const {
    if (head_size == 0) return first + row * stride;
    const int element = row % head_size, half = rotary_span / 2;
    int head = row / head_size;
    const bool is_gate = gated_heads > 0 && head % 2 == 1;
    if (gated_heads > 0) head = head / 2 + (is_gate ? gated_heads : 0);
    const bool rotates = !is_gate && element < rotary_span;
    return first + head * head_size + (rotates ? element % half * 2 + element / half : element);
  }
};

// A head chunk is a page's tokens by 64 elements of one head's keys or values.
inline constexpr int kChunkElements = kPageTokens * kBlockColumns;

inline constexpr int kMaxHeadChunks = 8;

// The chunks that a head takes in the cache. The kernels are compiled for powers of two.
constexpr int chunks_of(int head_size) {
  return static_cast<int>(std::bit_ceil<unsigned>(ceil_div(head_size, kBlockColumns)));
}

// Calls `visit.operator()<kChunks>()` for a head of at most kMost chunks.
template <int kMost = kMaxHeadChunks, class Visitor>
void with_head_chunks(int head_size, Visitor visit) {
  if constexpr (kMost > 1) {
    if (chunks_of(head_size) < kMost) return with_head_chunks<kMost / 2>(head_size, visit);
  }
  visit.template operator()<kMost>();
}

enum class KeyOrValue : int { kKey, kValue };

// One layer's part of a page is [KV head][key, value][chunk]. Heads are padded with zeros to whole
// chunks. Keys, like queries, keep RoPE's pairs together, which leaves their products unchanged.
struct CacheLayout {
  int kv_heads = 0;
  int head_chunks = 0;      // per head
  unsigned page_pitch = 0;  // in elements: other layers lie between this one's parts
  bool fp8 = false;         // each element is a byte, at the same index

  WARPFUSE_HOST_DEVICE constexpr unsigned element_bytes(unsigned of_dtype) const {
    return fp8 ? 1 : of_dtype;
  }

  WARPFUSE_HOST_DEVICE constexpr size_t head_start(int page, int head, KeyOrValue part) const {
    return static_cast<size_t>(page) * page_pitch +
           (2 * head + static_cast<int>(part)) * head_chunks * kChunkElements;
  }

  WARPFUSE_HOST_DEVICE static constexpr int index_in_head(int position, int element) {
    return element / kBlockColumns * kChunkElements +
           index_in_block(position % kPageTokens, element % kBlockColumns);
  }

  WARPFUSE_HOST_DEVICE constexpr int page_chunks() const { return kv_heads * 2 * head_chunks; }
};

}  // namespace warpfuse::cuda
