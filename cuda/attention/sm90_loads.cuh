// How TMA brings attention its operands, from either kind of heads. One load brings a head chunk:
// 64 elements of up to kPageTokens queries, keys or values.
#pragma once

#include "cuda/attention/paged_heads.cuh"
#include "cuda/attention/strided_heads.cuh"
#include "cuda/common/ptx/tma.cuh"

namespace warpfuse::cuda {

inline constexpr int kChunkBytes = 2 * kChunkElements;

struct ChunkTarget {
  int chunk;  // of the head
  uint32_t address;
  int bytes;
  uint32_t barrier;
};

struct PagedCopies : PagedHeads {
  CUtensorMap query_map;
  const void* zeros;  // a head chunk of them

  struct Tokens {
    const uint16_t* keys;
    int values;  // from there
    int bytes;   // of a chunk, up to the last token that exists
  };

  __device__ __forceinline__ void copy_queries(ChunkTarget to, const QueryBlock& work) const {
    ptx::tma_load(to.address, query_map, int3{to.chunk * kBlockColumns, work.head, work.first_row},
                  to.barrier);
  }

  __device__ __forceinline__ Tokens find_tokens(const QueryBlock& work, int position) const {
    return {
        base<uint16_t>(work, position, KeyOrValue::kKey) + position % kPageTokens * kBlockColumns,
        (op.layout.head_chunks + work.first_chunk) * kChunkElements,
        min(work.keys - position, kPageTokens) * kBlockRowBytes};
  }

  // The rest of the tile becomes zeros: it may hold NaN, which a weight of zero would not cancel.
  __device__ __forceinline__ void copy_tokens(ChunkTarget to, Tokens tokens,
                                              KeyOrValue part) const {
    const int start = (part == KeyOrValue::kValue ? tokens.values : 0) + to.chunk * kChunkElements;
    const int bytes = min(tokens.bytes, to.bytes);
    ptx::tma_load_1d(to.address, tokens.keys + start, bytes, to.barrier);
    if (bytes < to.bytes) ptx::tma_load_1d(to.address + bytes, zeros, to.bytes - bytes, to.barrier);
  }
};

struct StridedCopies : StridedHeads {
  CUtensorMap query_map, key_map, value_map;

  struct Tokens {
    int position, head, sequence;
  };

  __device__ __forceinline__ void copy_queries(ChunkTarget to, const QueryBlock& work) const {
    copy(to, query_map, {work.first_row, work.head, work.sequence});
  }

  __device__ __forceinline__ Tokens find_tokens(const QueryBlock& work, int position) const {
    return {position, work.head / group(), work.sequence};
  }

  __device__ __forceinline__ void copy_tokens(ChunkTarget to, Tokens tokens,
                                              KeyOrValue part) const {
    copy(to, part == KeyOrValue::kKey ? key_map : value_map, tokens);
  }

  __device__ __forceinline__ static void copy(ChunkTarget to, const CUtensorMap& map,
                                              Tokens tokens) {
    const int4 at{to.chunk * kBlockColumns, tokens.position, tokens.head, tokens.sequence};
    ptx::tma_load(to.address, map, at, to.barrier);
  }
};

}  // namespace warpfuse::cuda
