// The work tile of every attention kernel that takes many queries, and its accumulators.
//
// A kernel is written once, over a class that says where the heads lie: PagedHeads in the engine,
// or StridedHeads in a caller's arrays.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "model/plan.h"

namespace warpfuse::cuda {

// Consecutive queries of one head. `row` counts from the first of them.
struct QueryBlock {
  int sequence;  // a slot, or a place in the batch
  int head;
  int first_row;
  int rows;
  int position;  // the last key that the first query may see
  int window;
  int keys;             // that exist
  int first_chunk = 0;  // of the values and the outputs, where a wide head takes several blocks

  __device__ __forceinline__ int first_key(int row) const {
    return first_visible(position + row, window);
  }
  __device__ __forceinline__ int end_key(int row) const {
    return max(min(position + row + 1, keys), 0);
  }
  __device__ __forceinline__ int end_key() const { return end_key(rows - 1); }
};

// A kernel that is compiled for one head size.
template <class Heads>
struct AttentionKernel {
  void (*function)(Heads);
  size_t shared_bytes;
  int value_chunks;  // of a QueryBlock
};

// Of a query's outputs, given the sum of its weights. One that sees no key gives zeros.
__device__ __forceinline__ float output_factor(float sum) { return sum == 0 ? 0 : 1 / sum; }

// A warp's 16 rows of a wide product, as wgmma and a row of MMAs both leave them. Accumulator i is
// of the lane's row `i / 2 % 2`.

__device__ __forceinline__ int own_row(int half) {
  return warp_index() * kBlockRows + half * 8 + lane_index() / 4;
}

__device__ __forceinline__ int own_column(int index) {
  return index / 4 * 8 + lane_index() % 4 * 2 + index % 2;
}

// Into the A operands of the next product.
template <class T, int kCount>
__device__ __forceinline__ void to_fragments(const float (&sums)[kCount],
                                             ptx::Fragment (&operands)[kCount / 8]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i)
    operands[i / 4].reg[i % 4] = pack_pair<T>(sums[2 * i], sums[2 * i + 1]);
}

// `size` is a multiple of 8.
template <class T, int kCount>
__device__ __forceinline__ void store_row(T* to, int size, const float (&sums)[kCount], int half,
                                          float factor) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float* pair = sums + i + 2 * half;
    if (2 * i < size) store_pair(to + own_column(i), pair[0] * factor, pair[1] * factor);
  }
}

}  // namespace warpfuse::cuda
