// How TMA brings attention its operands, from either kind of heads. One load brings a head chunk:
// 64 elements of kPageTokens queries, keys or values.
#pragma once

#include "cuda/attention/paged_heads.cuh"
#include "cuda/attention/strided_heads.cuh"
#include "cuda/common/ptx/tma.cuh"

namespace warpfuse::cuda {

inline constexpr int kChunkBytes = 2 * kChunkElements;

struct ChunkTarget {
  int chunk;  // of the head
  uint32_t address;
  uint32_t barrier;
};

struct PagedCopies : PagedHeads {
  CUtensorMap query_map;
  const void* zeros;  // a head chunk of them

  struct Page {
    const uint16_t* keys;
    int bytes;  // of a chunk, that hold tokens
  };

  __device__ __forceinline__ void copy_queries(ChunkTarget to, const QueryBlock& work) const {
    ptx::tma_load(to.address, query_map, int3{to.chunk * kBlockColumns, work.head, work.first_row},
                  to.barrier);
  }

  __device__ __forceinline__ Page find_page(const QueryBlock& work, int position) const {
    return {base<uint16_t>(work, position, KeyOrValue::kKey),
            min(work.keys - position, kPageTokens) * kBlockRowBytes};
  }

  // The rest of the page becomes zeros: it may hold NaN, which a weight of zero would not cancel.
  __device__ __forceinline__ void copy_page(ChunkTarget to, Page page, KeyOrValue part) const {
    const size_t start = op.layout.head_start(0, 0, part) + to.chunk * kChunkElements;
    ptx::tma_load_1d(to.address, page.keys + start, page.bytes, to.barrier);
    if (page.bytes < kChunkBytes)
      ptx::tma_load_1d(to.address + page.bytes, zeros, kChunkBytes - page.bytes, to.barrier);
  }
};

struct StridedCopies : StridedHeads {
  CUtensorMap query_map, key_map, value_map;

  struct Page {
    int position, head, sequence;
  };

  __device__ __forceinline__ void copy_queries(ChunkTarget to, const QueryBlock& work) const {
    copy(to, query_map, {work.first_row, work.head, work.sequence});
  }

  __device__ __forceinline__ Page find_page(const QueryBlock& work, int position) const {
    return {position, work.head / group(), work.sequence};
  }

  __device__ __forceinline__ void copy_page(ChunkTarget to, Page page, KeyOrValue part) const {
    copy(to, part == KeyOrValue::kKey ? key_map : value_map, page);
  }

  __device__ __forceinline__ static void copy(ChunkTarget to, const CUtensorMap& map, Page page) {
    const int4 at{to.chunk * kBlockColumns, page.position, page.head, page.sequence};
    ptx::tma_load(to.address, map, at, to.barrier);
  }
};

}  // namespace warpfuse::cuda
