// The heads of a pass of prefill, whose keys and values are in the cache.
#pragma once

#include "cuda/attention/span.cuh"
#include "cuda/attention/tile.cuh"
#include "cuda/pass/pass.h"

namespace warpfuse::cuda {

struct PagedHeads {
  AttentionOp op;
  Workspace space;
  Pass pass;

  WARPFUSE_HOST_DEVICE int size() const { return space.head_size; }
  WARPFUSE_HOST_DEVICE float scale_log2() const { return op.scale_log2; }

  // How many CTAs could have work. The pass's tiles already have the kernel's number of rows.
  WARPFUSE_HOST_DEVICE int pieces(int /*rows*/) const { return pass.tile_count * space.heads; }

  // Later tiles see more keys, so they go first, and the CTAs take them back and forth.
  template <int kRows, class Visitor>
  __device__ __forceinline__ void for_each_span(Visitor visit) const {
    const unsigned heads = space.heads;
#pragma unroll 1
    for (unsigned lap = 0;; ++lap) {
      const unsigned index =
          lap * gridDim.x + (lap % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
      if (index >= pieces(kRows)) return;
      const QueryTile tile = pass.tiles[pass.tile_count - 1 - index / heads];
      const Row& first = pass.rows[tile.first_row];
      visit(QuerySpan{first.slot, static_cast<int>(index % heads), tile.first_row, tile.rows,
                      first.position, op.window, first.position + tile.rows});
    }
  }

  template <class T>
  __device__ __forceinline__ const T* query(const QuerySpan& span, size_t row) const {
    return static_cast<const T*>(op.input) + (span.first_row + row) * space.heads_pitch +
           span.head * size();
  }

  template <class T>
  __device__ __forceinline__ T* result(const QuerySpan& span, size_t row) const {
    return static_cast<T*>(op.output) + (span.first_row + row) * space.attended_pitch +
           span.head * size();
  }

  __device__ __forceinline__ void keep_log_sum(const QuerySpan& /*span*/, int /*row*/,
                                               float2 /*maximum_and_sum*/) const {}

  // An element of a key or value is at `base(...)[index(position, element)]`.
  template <class T>
  __device__ __forceinline__ const T* base(const QuerySpan& span, int position,
                                           KeyOrValue part) const {
    const int page = space.pages_of(span.sequence)[position / kPageTokens];
    return static_cast<const T*>(op.cache) +
           space.cache.head_start(page, span.head / space.group_heads, part);
  }

  __device__ __forceinline__ static int index(int position, int element) {
    return CacheLayout::index_in_head(position, element);
  }

  // Starts copying kTokens keys or values to shared memory, a slab after the other.
  template <class T, int kSlabs, int kTokens, int kThreads>
  __device__ __forceinline__ void request(uint32_t to, const QuerySpan& span, int position,
                                          KeyOrValue part) const {
    const T* from = base<T>(span, position, part);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      copy_tokens<kTokens, kThreads>(to + slab * kTokens * kLineBytes, from + slab * kSlabElements,
                                     position, span.keys - 1);
    }
  }
};

}  // namespace warpfuse::cuda
