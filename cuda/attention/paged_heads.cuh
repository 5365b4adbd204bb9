// The heads of a pass of prefill, whose keys and values are in the cache.
#pragma once

#include "cuda/attention/query_block.cuh"
#include "cuda/attention/warp_attention.cuh"
#include "cuda/common/pass.h"

namespace warpfuse::cuda {

struct PagedHeads {
  static constexpr int kMostChunks = kMaxHeadChunks;

  AttentionOp op;
  Pass pass;
  int value_chunks = op.layout.head_chunks;  // of a query block

  WARPFUSE_HOST_DEVICE int size() const { return op.head_size; }
  WARPFUSE_HOST_DEVICE float scale_log2() const { return op.scale_log2; }

  WARPFUSE_HOST_DEVICE int head_blocks() const { return op.layout.head_chunks / value_chunks; }

  // How many CTAs could have work. The pass's tiles already have the kernel's number of rows.
  WARPFUSE_HOST_DEVICE int work_tiles(int /*rows*/) const {
    return pass.tile_count * op.heads * head_blocks();
  }

  // Later tiles see more keys, so they go first, and the CTAs take them in snake order.
  template <int kRows, class Visitor>
  __device__ __forceinline__ void for_each_query_block(Visitor visit) const {
    const unsigned heads = op.heads, blocks = head_blocks();
#pragma unroll 1
    for (unsigned wave = 0;; ++wave) {
      const unsigned index =
          wave * gridDim.x + (wave % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
      if (index >= work_tiles(kRows)) return;
      const QueryTile tile = pass.tiles[pass.tile_count - 1 - index / (heads * blocks)];
      const Row& first = pass.rows[tile.first_row];
      visit(QueryBlock{first.slot, static_cast<int>(index % heads), tile.first_row, tile.rows,
                       first.position, op.window, first.position + tile.rows,
                       static_cast<int>(index / heads % blocks * value_chunks)});
    }
  }

  template <class T>
  __device__ __forceinline__ const T* query(const QueryBlock& work, size_t row) const {
    return static_cast<const T*>(op.queries) + (work.first_row + row) * op.query_pitch +
           work.head * size();
  }

  template <class T>
  __device__ __forceinline__ T* result(const QueryBlock& work, size_t row) const {
    return static_cast<T*>(op.output) + (work.first_row + row) * op.output_pitch +
           work.head * size() + work.first_chunk * kBlockColumns;
  }

  __device__ __forceinline__ void store_log_sum_exp(const QueryBlock& /*work*/, int /*row*/,
                                                    float2 /*maximum_and_sum*/) const {}

  // Of a row's softmax.
  __device__ __forceinline__ float denominator(const QueryBlock& work,
                                               float2 maximum_and_sum) const {
    const auto [maximum, sum] = maximum_and_sum;
    return op.sinks == nullptr ? sum
                               : sum + exp2f(__ldg(op.sinks + work.head * size() / 2) - maximum);
  }

  // An element of a key or value is at `base(...)[index(position, element)]`.
  template <class T>
  __device__ __forceinline__ const T* base(const QueryBlock& work, int position,
                                           KeyOrValue part) const {
    const int page = op.tables.page(work.sequence, position / kPageTokens);
    return static_cast<const T*>(op.cache) +
           op.layout.head_start(page, work.head / op.group_heads, part) +
           (part == KeyOrValue::kValue ? work.first_chunk * kChunkElements : 0);
  }

  __device__ __forceinline__ static int index(int position, int element) {
    return CacheLayout::index_in_head(position, element);
  }

  // Starts copying kTokens keys or values to shared memory, a head chunk after the other.
  template <class T, int kHeadChunks, int kTokens, int kThreads>
  __device__ __forceinline__ void request(uint32_t to, const QueryBlock& work, int position,
                                          KeyOrValue part) const {
    const T* from = base<T>(work, position, part);
#pragma unroll
    for (int chunk = 0; chunk < kHeadChunks; ++chunk) {
      copy_tokens<kTokens, kThreads>(to + chunk * kTokens * kBlockRowBytes,
                                     from + chunk * kChunkElements, position, work.keys - 1);
    }
  }
};

}  // namespace warpfuse::cuda
