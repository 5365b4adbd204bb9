// What the warp-specialised sm_90 kernels are made of: a producer thread that fills a ring of
// shared-memory buffers by TMA, and two warpgroups that consume each of them.
#pragma once

#include "cuda/common/ptx/mbarrier.cuh"
#include "cuda/common/ptx/tma.cuh"
#include "cuda/common/ptx/wgmma.cuh"

namespace warpfuse::cuda {

inline constexpr int kConsumerGroups = 2;
inline constexpr int kConsumerThreads = kConsumerGroups * ptx::kWarpgroupThreads;
inline constexpr int kPipelineThreads = kConsumerThreads + ptx::kWarpgroupThreads;

__device__ __forceinline__ bool is_producer() { return threadIdx.x == kConsumerThreads; }

// Every thread of the producer's warpgroup calls `produce`. With kPassesRegisters that warpgroup
// gives registers to the consumers, for which it must be launched whole.
template <bool kPassesRegisters = true, class Produce, class Consume>
__device__ __forceinline__ void run_roles(Produce produce, Consume consume) {
  if (ptx::warpgroup_index() == kConsumerGroups) {
    if constexpr (kPassesRegisters) ptx::setmaxnreg_dec<40>();
    produce();
  } else {
    if constexpr (kPassesRegisters) ptx::setmaxnreg_inc<232>();
    consume();
  }
}

// Needs no deadline, since it waits only for copies and for its own cluster.
__device__ __forceinline__ void wait_for_phase(uint32_t barrier, uint32_t phase) {
  while (!ptx::mbarrier_try_wait(barrier, phase)) {
  }
}

// In shared memory. With kCtas above 1, a buffer is free once a whole cluster has released it.
template <int kBuffers, int kBufferBytes, int kCtas = 1>
struct Pipeline {
  static_assert(kBufferBytes % ptx::kSwizzleBytes == 0);

  alignas(ptx::kSwizzleBytes) std::byte buffers[kBuffers][kBufferBytes];
  uint64_t full[kBuffers];
  uint64_t empty[kBuffers];

  // One thread calls it, ahead of a barrier. Each of the producers claims every buffer.
  __device__ __forceinline__ void set_up(int producers = 1) {
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      ptx::mbarrier_init(ptx::shared_address(full + buffer), producers);
      ptx::mbarrier_init(ptx::shared_address(empty + buffer), kCtas * kConsumerThreads / 32);
    }
    ptx::fence_proxy_async();
  }

  // A pipeline stage and its mbarrier phase.
  class Cursor {
   public:
    __device__ __forceinline__ explicit Cursor(const Pipeline& pipeline)
        : base_(ptx::shared_address(&pipeline)) {}

    __device__ __forceinline__ uint32_t data() const { return base_ + buffer_ * kBufferBytes; }
    __device__ __forceinline__ uint32_t full() const {
      return base_ + offsetof(Pipeline, full) + buffer_ * 8;
    }

    __device__ __forceinline__ void advance() {
      if (++buffer_ == kBuffers) buffer_ = 0, phase_ ^= 1;
    }

    // The producer waits for the buffer, then copies this many bytes to it.
    __device__ __forceinline__ void claim(int bytes) const {
      wait_for_phase(empty(), phase_ ^ 1);
      ptx::mbarrier_expect_tx(full(), bytes);
    }

    // Whole warps of consumers call these.
    __device__ __forceinline__ uint32_t acquire() const {
      wait_for_phase(full(), phase_);
      return data();
    }

    __device__ __forceinline__ void release() const {
      __syncwarp();
      if (lane_index() >= kCtas) return;
      kCtas == 1 ? ptx::mbarrier_arrive(empty())
                 : ptx::mbarrier_arrive_remote(lane_index(), empty());
    }

   private:
    __device__ __forceinline__ uint32_t empty() const { return full() + kBuffers * 8; }

    uint32_t base_;
    int buffer_ = 0;
    uint32_t phase_ = 0;
  };
};

}  // namespace warpfuse::cuda
