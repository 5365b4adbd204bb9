// Copies from global to shared memory, which are asynchronous from sm_80 on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/common/ptx/global.cuh"
#include "cuda/common/ptx/mbarrier.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/ptx/warp.cuh"

namespace warpfuse::cuda::ptx {

#if __CUDA_ARCH__ >= 800
// Unless `valid`, these read nothing and write zeros. The first bypasses L1.
__device__ __forceinline__ void cp_async_16(uint32_t to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void cp_async_4(uint32_t to, const void* from, bool valid = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 4 : 0)
               : "memory");
}

__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// For data that is read once, so that it does not push activations out of L2.
__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
#else
// On sm_75 a copy passes through registers, so it is done when it returns.
__device__ __forceinline__ void cp_async_16(uint32_t to, const void* from, bool valid = true) {
  store_shared(to, valid ? __ldcg(static_cast<const uint4*>(from)) : uint4{});
}

__device__ __forceinline__ void cp_async_4(uint32_t to, const void* from, bool valid = true) {
  store_shared(to, valid ? __ldca(static_cast<const uint32_t*>(from)) : 0U);
}

__device__ __forceinline__ void cp_async_commit() {}

template <int kPending>
__device__ __forceinline__ void cp_async_wait() {}

__device__ __forceinline__ uint64_t evict_first_policy() { return 0; }
#endif

// For a number of pending groups that is known only at run time.
template <int kMost>
__device__ __forceinline__ void cp_async_wait(int pending) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return cp_async_wait<kMost - 1>(pending);
  }
  cp_async_wait<kMost>();
}

// A line of 128 bytes.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A multiple of 16 bytes, by one thread. It does nothing before sm_90.
__device__ __forceinline__ void bulk_prefetch_to_l2(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Runs of `bytes`, a multiple of 16, that lie at equal distances.
struct StridedCopy {
  const void* from;
  int bytes;
  int count = 1;
  size_t from_stride = 0;
  int to_stride = 0;

  __device__ __forceinline__ const std::byte* source(int index) const {
    return static_cast<const std::byte*>(from) + index * from_stride;
  }
};

// A lane's own run of `bytes`, a multiple of 16 that may be 0. `to` counts from the destination.
struct LaneCopy {
  const void* from;
  int to;
  int bytes;
};

// A whole warp makes the copy, and completes a phase of an mbarrier that expects
// kBulkCopyArrivals. On sm_90 each run is one TMA instruction.
#if __CUDA_ARCH__ >= 900
inline constexpr int kBulkCopyArrivals = 1;

__device__ __forceinline__ void copy_run(uint32_t to, const void* from, int bytes, uint32_t barrier,
                                         uint64_t policy) {
  asm volatile(
// The first form needs CUDA 12.8. On sm_120 the second becomes a call into the driver
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
      "cp.async.bulk.shared::cta"
#else
      "cp.async.bulk.shared::cluster"
#endif
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void bulk_copy(uint32_t to, const StridedCopy& copy, uint32_t barrier,
                                          uint64_t policy) {
  if (lane_index() != 0) return;
  mbarrier_expect_tx(barrier, copy.count * copy.bytes);
  if (copy.bytes == 0) return;
#pragma unroll 1
  for (int i = 0; i < copy.count; ++i)
    copy_run(to + i * copy.to_stride, copy.source(i), copy.bytes, barrier, policy);
}

template <int kCount>
__device__ __forceinline__ void bulk_copy(uint32_t to, const LaneCopy (&copies)[kCount],
                                          uint32_t barrier, uint64_t policy) {
  int bytes = 0;
#pragma unroll
  for (const LaneCopy& copy : copies) bytes += copy.bytes;
  bytes = __reduce_add_sync(kAllLanes, bytes);
  if (lane_index() == 0) mbarrier_expect_tx(barrier, bytes);
  __syncwarp();
#pragma unroll
  for (const LaneCopy& copy : copies) {
    if (copy.bytes > 0) copy_run(to + copy.to, copy.from, copy.bytes, barrier, policy);
  }
}
#else
inline constexpr int kBulkCopyArrivals = 32;

#if __CUDA_ARCH__ >= 800
// Given a cache policy, ptxas 13.0 can turn cp.async into an illegal instruction for sm_90 and
// later. Copies from one pair of address registers follow each other without a wait.
__device__ __forceinline__ void copy_run(uint32_t to, const std::byte* from, int bytes) {
  constexpr int kCopies = 8, kCopyBytes = 32 * 16;
  const int own = lane_index() * 16;
  to += own, from += own;
#pragma unroll 1
  for (; bytes >= kCopies * kCopyBytes; bytes -= kCopies * kCopyBytes) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) cp_async_16(to + i * kCopyBytes, from + i * kCopyBytes);
    to += kCopies * kCopyBytes, from += kCopies * kCopyBytes;
  }
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    if (own + i * kCopyBytes < bytes) cp_async_16(to + i * kCopyBytes, from + i * kCopyBytes);
  }
}

__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
#else
// The warp's registers hold 8 KB at a time, which is about what a T4 needs in flight.
__device__ __forceinline__ void copy_run(uint32_t to, const std::byte* from, int bytes) {
  constexpr int kLoads = 16, kLoadBytes = 32 * 16;
#pragma unroll 1
  for (int start = lane_index() * 16; start < bytes; start += kLoads * kLoadBytes) {
    uint4 vectors[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int offset = start + i * kLoadBytes;
      vectors[i] = load_if<uint4>(offset < bytes, from + offset);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (start + i * kLoadBytes < bytes) store_shared(to + start + i * kLoadBytes, vectors[i]);
    }
  }
}

__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) { mbarrier_arrive(barrier); }
#endif

__device__ __forceinline__ void bulk_copy(uint32_t to, const StridedCopy& copy, uint32_t barrier,
                                          uint64_t /*policy*/) {
#pragma unroll 1
  for (int i = 0; i < copy.count; ++i, to += copy.to_stride)
    copy_run(to, copy.source(i), copy.bytes);
  arrive_after_copies(barrier);
}

template <int kCount>
__device__ __forceinline__ void bulk_copy(uint32_t to, const LaneCopy (&copies)[kCount],
                                          uint32_t barrier, uint64_t /*policy*/) {
#pragma unroll
  for (const LaneCopy& copy : copies) {
#pragma unroll 1
    for (unsigned lanes = __ballot_sync(kAllLanes, copy.bytes > 0); lanes != 0;
         lanes &= lanes - 1) {
      const auto of_lane = [&](auto value) {
        return __shfl_sync(kAllLanes, value, __ffs(lanes) - 1);
      };
      const uintptr_t from = of_lane(reinterpret_cast<uintptr_t>(copy.from));
      copy_run(to + of_lane(copy.to), reinterpret_cast<const std::byte*>(from),
               of_lane(copy.bytes));
    }
  }
  arrive_after_copies(barrier);
}
#endif

}  // namespace warpfuse::cuda::ptx
