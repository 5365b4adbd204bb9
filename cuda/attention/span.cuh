// The piece of work of every attention kernel that takes many queries.
//
// A kernel is written once, over a class that says where the heads lie: PagedHeads in the engine,
// or StridedHeads in a caller's arrays.
#pragma once

#include "model/plan.h"

namespace warpfuse::cuda {

// Consecutive queries of one head. `row` counts from the first of them.
struct QuerySpan {
  int sequence;  // a slot, or a place in the batch
  int head;
  int first_row;
  int rows;
  int position;  // the last key that the first query may see
  int window;
  int keys;  // that exist

  __device__ __forceinline__ int first_key(int row) const {
    return first_visible(position + row, window);
  }
  __device__ __forceinline__ int end_key(int row) const {
    return max(min(position + row + 1, keys), 0);
  }
  __device__ __forceinline__ int end_key() const { return end_key(rows - 1); }
};

// Of a query's outputs, given the sum of its weights. One that sees no key gives zeros.
__device__ __forceinline__ float output_factor(float sum) { return sum == 0 ? 0 : 1 / sum; }

}  // namespace warpfuse::cuda
