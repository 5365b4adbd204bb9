// How the copy engine brings attention its operands, from either kind of heads. A slab of shared
// memory gets 64 elements of kPageTokens queries, keys or values.
#pragma once

#include "cuda/attention/paged_heads.cuh"
#include "cuda/attention/strided_heads.cuh"
#include "cuda/ptx/tma.cuh"

namespace warpfuse::cuda {

inline constexpr int kSlabBytes = 2 * kSlabElements;

struct SlabTarget {
  int slab;  // of the head
  uint32_t address;
  uint32_t barrier;
};

struct PagedCopies : PagedHeads {
  CUtensorMap query_map;

  struct Page {
    const uint16_t* keys;
    int bytes;  // of a slab, that hold tokens
  };

  __device__ __forceinline__ void copy_queries(SlabTarget to, const QuerySpan& span) const {
    ptx::copy_box(to.address, query_map, int3{to.slab * kBlockColumns, span.head, span.first_row},
                  to.barrier);
  }

  __device__ __forceinline__ Page find_page(const QuerySpan& span, int position) const {
    return {base<uint16_t>(span, position, KeyOrValue::kKey),
            min(span.keys - position, kPageTokens) * kLineBytes};
  }

  // The rest of the page becomes zeros: it may hold NaN, which a weight of zero would not cancel.
  __device__ __forceinline__ void copy_page(SlabTarget to, Page page, KeyOrValue part) const {
    const size_t start = space.cache.head_start(0, 0, part) + to.slab * kSlabElements;
    ptx::copy_bytes(to.address, page.keys + start, page.bytes, to.barrier);
    if (page.bytes < kSlabBytes)
      ptx::copy_bytes(to.address + page.bytes, space.zeros, kSlabBytes - page.bytes, to.barrier);
  }
};

struct StridedCopies : StridedHeads {
  CUtensorMap query_map, key_map, value_map;

  struct Page {
    int position, head, sequence;
  };

  __device__ __forceinline__ void copy_queries(SlabTarget to, const QuerySpan& span) const {
    copy(to, query_map, {span.first_row, span.head, span.sequence});
  }

  __device__ __forceinline__ Page find_page(const QuerySpan& span, int position) const {
    return {position, span.head / group(), span.sequence};
  }

  __device__ __forceinline__ void copy_page(SlabTarget to, Page page, KeyOrValue part) const {
    copy(to, part == KeyOrValue::kKey ? key_map : value_map, page);
  }

  __device__ __forceinline__ static void copy(SlabTarget to, const CUtensorMap& map, Page page) {
    const int4 at{to.slab * kBlockColumns, page.position, page.head, page.sequence};
    ptx::copy_box(to.address, map, at, to.barrier);
  }
};

}  // namespace warpfuse::cuda
