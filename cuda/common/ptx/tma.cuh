// TMA, sm_90's asynchronous copies of tiles, and the clusters of CTAs that can share a copy. One
// thread issues each, and it completes its bytes on an mbarrier.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace warpfuse::cuda::ptx {

__device__ __forceinline__ void tma_load_1d(uint32_t to, const void* from, int bytes,
                                            uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// The box of a tensor that starts at these coordinates. What lies outside the tensor reads as
// zeros.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, int3 at,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
      : "memory");
}

// The same, with a policy for L2.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, int3 at,
                                         uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, int4 at,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// The same to each of a cluster's kCtas, at the same addresses.
template <int kCtas>
__device__ __forceinline__ void tma_load_multicast(uint32_t to, const CUtensorMap& map, int3 at,
                                                   uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(uint16_t{(1 << kCtas) - 1})
      : "memory");
}

__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, int3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z));
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Arrives at the mbarrier that has this address in a CTA of the cluster.
__device__ __forceinline__ void mbarrier_arrive_remote(int cta, uint32_t barrier) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(cta)
      : "memory");
}

__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace warpfuse::cuda::ptx
