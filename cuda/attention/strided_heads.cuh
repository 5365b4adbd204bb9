// The heads in a caller's arrays. It has the interface of PagedHeads.
#pragma once

#include <numbers>

#include "cuda/attention/attention.h"
#include "cuda/attention/query_block.cuh"
#include "cuda/common/ptx/copy.cuh"

namespace warpfuse::cuda {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// A CTA starts copying kRows rows to swizzled blocks, a head chunk after the other. What lies
// beyond `rows` or `size` becomes zeros.
template <int kHeadChunks, int kRows, int kThreads, class T>
__device__ __forceinline__ void copy_rows(uint32_t to, const T* from, int64_t stride, int rows,
                                          int size) {
  constexpr int kRowVectors = kHeadChunks * kBlockColumns / 8;
  constexpr int kCopyRows = kThreads / kRowVectors;
  const int row = threadIdx.x / kRowVectors;
  const int column = threadIdx.x % kRowVectors * 8;
  to += column / kBlockColumns * kRows * kBlockRowBytes +
        2 * index_in_block(row, column % kBlockColumns);
  from += row * stride + column;
  const int own_rows = column < size ? rows - row : 0;
#pragma unroll
  for (int done = 0; done < kRows; done += kCopyRows, from += kCopyRows * stride) {
    ptx::cp_async_16(to + done * kBlockRowBytes, from, done < own_rows);
  }
}

// Cuts every head's tokens into tiles. Under a causal mask a CTA takes one from each end together,
// so all have the same work, and those that run at once share few heads.
struct HeadTiles {
  int batch, heads, tokens, rows;
  bool paired;

  WARPFUSE_HOST_DEVICE int tiles() const { return ceil_div(tokens, rows); }
  WARPFUSE_HOST_DEVICE int head_work_tiles() const {
    return paired ? ceil_div(tiles(), 2) : tiles();
  }
  WARPFUSE_HOST_DEVICE int work_tiles() const { return batch * heads * head_work_tiles(); }

  // Calls `visit(sequence, head, first_token)`.
  template <class Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) const {
#pragma unroll 1
    for (int item = blockIdx.x; item < work_tiles(); item += gridDim.x) {
      const int head = item / head_work_tiles();
      const int early = item % head_work_tiles();
#pragma unroll 1
      for (int tile = paired ? tiles() - 1 - early : early;; tile = early) {
        visit(head / heads, head % heads, tile * rows);
        if (tile == early) break;
      }
    }
  }
};

struct StridedHeads : StridedAttention {
  static constexpr int kMostChunks = 2;

  WARPFUSE_HOST_DEVICE int size() const { return head_size; }
  WARPFUSE_HOST_DEVICE float scale_log2() const { return scale * kLog2E; }
  WARPFUSE_HOST_DEVICE int group() const { return heads / kv_heads; }

  WARPFUSE_HOST_DEVICE HeadTiles query_tiles(int rows) const {
    return {batch, heads, query_tokens, rows, causal};
  }
  WARPFUSE_HOST_DEVICE int work_tiles(int rows) const { return query_tiles(rows).work_tiles(); }

  // The result may be negative, or past the last key.
  __device__ __forceinline__ int last_key_of(int query) const {
    return causal ? query + key_tokens - query_tokens : key_tokens;
  }
  __device__ __forceinline__ int first_query_of(int key) const {
    return causal ? max(key + query_tokens - key_tokens, 0) : 0;
  }

  template <int kRows, class Visitor>
  __device__ __forceinline__ void for_each_query_block(Visitor visit) const {
    query_tiles(kRows).for_each([&](int sequence, int head, int first) {
      visit(QueryBlock{sequence, head, first, min(kRows, query_tokens - first), last_key_of(first),
                       0, key_tokens});
    });
  }

  template <class T>
  __device__ __forceinline__ const T* query(const QueryBlock& work, int row) const {
    return queries.at<T>(work.sequence, work.head, work.first_row + row);
  }

  template <class T>
  __device__ __forceinline__ T* result(const QueryBlock& work, int row) const {
    return results.at<T>(work.sequence, work.head, work.first_row + row);
  }

  // The maximum is of the scores times scale_log2().
  __device__ __forceinline__ void store_log_sum_exp(const QueryBlock& work, int row,
                                                    float2 maximum_and_sum) const {
    *log_sums.at<float>(work.sequence, work.head, work.first_row + row) =
        (maximum_and_sum.x + log2f(maximum_and_sum.y)) * (1 / kLog2E);
  }

  __device__ __forceinline__ float denominator(const QueryBlock& /*work*/,
                                               float2 maximum_and_sum) const {
    return maximum_and_sum.y;
  }

  __device__ __forceinline__ const HeadArray& array(KeyOrValue part) const {
    return part == KeyOrValue::kKey ? keys : values;
  }

  template <class T>
  __device__ __forceinline__ const T* base(const QueryBlock& work, int position,
                                           KeyOrValue part) const {
    return array(part).at<T>(work.sequence, work.head / group(), position);
  }

  __device__ __forceinline__ static int index(int /*position*/, int element) { return element; }

  template <class T, int kHeadChunks, int kTokens, int kThreads>
  __device__ __forceinline__ void request(uint32_t to, const QueryBlock& work, int position,
                                          KeyOrValue part) const {
    copy_rows<kHeadChunks, kTokens, kThreads>(
        to, base<T>(work, position, part), array(part).token_stride, key_tokens - position, size());
  }
};

}  // namespace warpfuse::cuda
