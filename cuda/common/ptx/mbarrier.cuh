// Barriers in shared memory, whose phase ends after a number of arrivals.
#pragma once

#include <cstdint>

#include "cuda/common/ptx/shared.cuh"

namespace warpfuse::cuda::ptx {

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
               : "memory");
}

// Whether the phase of this parity has completed. Before sm_90 it tests both, since ptxas would
// hold a register all through the kernel for each test whose parity is not a constant.
__device__ __forceinline__ bool mbarrier_test_wait(uint32_t barrier, uint32_t parity) {
  const auto test = [barrier](uint32_t parity) {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(barrier), "r"(parity)
        : "memory");
    return passed != 0;
  };
  if constexpr (__CUDA_ARCH__ >= 900) return test(parity);
  const bool even = test(0), odd = test(1);
  return parity == 0 ? even : odd;
}
#else
// sm_75 has none, so atomics stand in. The first word counts the arrivals that are pending, below
// the phase's parity, and the second has the number that each phase starts with.
inline constexpr uint32_t kParityBit = 1U << 31;

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %1};" ::"r"(barrier), "r"(arrivals) : "memory");
}

// The last arrival starts the next phase.
__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile(
      "{ .reg .b32 word; .reg .pred last;"
      "atom.acq_rel.cta.shared.add.u32 word, [%0], -1;"
      "shl.b32 word, word, 1; setp.eq.u32 last, word, 2;"
      "ld.shared.b32 word, [%0 + 4]; or.b32 word, word, %1;"
      "@last red.release.cta.shared.add.u32 [%0], word; }" ::"r"(barrier),
      "n"(kParityBit)
      : "memory");
}

__device__ __forceinline__ bool mbarrier_test_wait(uint32_t barrier, uint32_t parity) {
  uint32_t word;
  asm volatile("ld.acquire.cta.shared.b32 %0, [%1];" : "=r"(word) : "r"(barrier) : "memory");
  return word / kParityBit != parity;
}
#endif

// As mbarrier_test_wait(), but from sm_90 on it may sleep a little first.
__device__ __forceinline__ bool mbarrier_try_wait(uint32_t barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  uint32_t passed;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(passed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return passed != 0;
#else
  return mbarrier_test_wait(barrier, parity);
#endif
}

// The same, for a warp that should take no time from the others.
__device__ __forceinline__ bool mbarrier_sleep_wait(uint32_t barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  uint32_t passed;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2, 1000000; selp.u32 %0, 1, "
      "0, p; }"
      : "=r"(passed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return passed != 0;
#else
  __nanosleep(500);
  return mbarrier_try_wait(barrier, parity);
#endif
}

// Arrives, and makes the phase wait for so many bytes as well. From sm_90 on.
__device__ __forceinline__ void mbarrier_expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Makes this thread's writes to shared memory, new mbarriers too, visible to TMA and wgmma.
__device__ __forceinline__ void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Orders ordinary accesses to global memory with those of TMA.
__device__ __forceinline__ void fence_proxy_async_global() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

}  // namespace warpfuse::cuda::ptx
