// What Hopper's prefill kernels are made of: a producer thread that fills stages of shared memory,
// and two warpgroups that consume each of them.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace warpfuse::cuda {

inline constexpr int kConsumerGroups = 2;
inline constexpr int kConsumerThreads = kConsumerGroups * ptx::kWarpgroupThreads;
inline constexpr int kPipelineThreads = kConsumerThreads + ptx::kWarpgroupThreads;

__device__ __forceinline__ bool is_producer() { return threadIdx.x == kConsumerThreads; }

// The producer's warpgroup passes its registers to the consumers. All of it calls `produce`.
template <class Produce, class Consume>
__device__ __forceinline__ void run_roles(Produce produce, Consume consume) {
  if (ptx::warpgroup_index() == kConsumerGroups) {
    ptx::shrink_registers<40>();
    produce();
  } else {
    ptx::grow_registers<232>();
    consume();
  }
}

// Needs no deadline, since it waits only for copies and for its own cluster.
__device__ __forceinline__ void wait_for_phase(uint32_t barrier, uint32_t parity) {
  while (!ptx::mbarrier_passed(barrier, parity)) {
  }
}

// In shared memory. With kCtas above 1, a stage is free once a whole cluster has released it.
template <int kStages, int kStageBytes, int kCtas = 1>
struct Pipeline {
  static_assert(kStageBytes % ptx::kSwizzleBytes == 0);

  alignas(ptx::kSwizzleBytes) std::byte stages[kStages][kStageBytes];
  uint64_t filled[kStages];
  uint64_t emptied[kStages];

  // One thread calls it, ahead of a barrier.
  __device__ __forceinline__ void set_up() {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(ptx::shared_address(filled + stage), 1);
      ptx::mbarrier_init(ptx::shared_address(emptied + stage), kCtas * kConsumerThreads / 32);
    }
    ptx::publish_shared();
  }

  // A place in the endless sequence of stages.
  class Cursor {
   public:
    __device__ __forceinline__ explicit Cursor(const Pipeline& pipeline)
        : base_(ptx::shared_address(&pipeline)) {}

    __device__ __forceinline__ uint32_t data() const { return base_ + stage_ * kStageBytes; }
    __device__ __forceinline__ uint32_t filled() const {
      return base_ + offsetof(Pipeline, filled) + stage_ * 8;
    }

    __device__ __forceinline__ void advance() {
      if (++stage_ == kStages) stage_ = 0, lap_ ^= 1;
    }

    // The producer waits for the stage, then copies this many bytes to it.
    __device__ __forceinline__ void claim(int bytes) const {
      wait_for_phase(emptied(), lap_ ^ 1);
      ptx::expect_bytes(filled(), bytes);
    }

    // Whole warps of consumers call these.
    __device__ __forceinline__ uint32_t acquire() const {
      wait_for_phase(filled(), lap_);
      return data();
    }

    __device__ __forceinline__ void release() const {
      __syncwarp();
      if (lane_index() >= kCtas) return;
      kCtas == 1 ? ptx::mbarrier_arrive(emptied())
                 : ptx::mbarrier_arrive_in(lane_index(), emptied());
    }

   private:
    __device__ __forceinline__ uint32_t emptied() const { return filled() + kStages * 8; }

    uint32_t base_;
    int stage_ = 0;
    uint32_t lap_ = 0;  // its parity
  };
};

}  // namespace warpfuse::cuda
