// The ring of shared-memory slots through which weights and cached tokens reach the workers.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/decode/shared_memory.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/stages/element.cuh"
#include "cuda/stages/watchdog.cuh"

namespace warpfuse::cuda {

// A place in the endless sequence of slots.
class RingCursor {
 public:
  __device__ RingCursor(DecodeShared& shared, const RingShape& shape)
      : base_(ptx::shared_address(&shared)), shape_(shape) {}

  __device__ uint32_t data() const { return base_ + shape_.offset + slot_ * kSlotBytes; }
  __device__ uint32_t filled() const { return base_ + offsetof(DecodeShared, filled) + slot_ * 8; }
  __device__ uint32_t emptied() const { return base_ + offsetof(DecodeShared, emptied) + slot_ * 8; }

  __device__ __forceinline__ void wait_until_filled(Watchdog& watchdog) const {
    watchdog.spin_until([&] { return ptx::mbarrier_passed(filled(), lap_); });
  }

  // Passes at once on the first lap.
  __device__ __forceinline__ void wait_until_emptied(Watchdog& watchdog) const {
    watchdog.spin_until([&] { return ptx::mbarrier_passed(emptied(), lap_ ^ 1); });
  }

  __device__ __forceinline__ void advance() {
    if (++slot_ == shape_.slots) slot_ = 0, lap_ ^= 1;
  }

 private:
  uint32_t base_;
  const RingShape& shape_;
  int slot_ = 0;
  uint32_t lap_ = 0;  // its parity
};

__device__ __forceinline__ void initialise_ring(DecodeShared& shared) {
  if (threadIdx.x >= kMaxRingSlots) return;
  ptx::mbarrier_init(ptx::shared_address(shared.filled + threadIdx.x), ptx::kBulkCopyArrivals);
  ptx::mbarrier_init(ptx::shared_address(shared.emptied + threadIdx.x), kWorkerWarps);
}

// The loader warp's end.
class RingWriter {
 public:
  __device__ RingWriter(DecodeShared& shared, const DecodeArguments& arguments)
      : next_(shared, arguments.ring), oldest_(next_), shape_(arguments.ring), watchdog_(arguments.spin_limit) {}

  __device__ __forceinline__ void start_op() { pushed_ = 0; }

  // Memory streams fastest with many requests queued, but a handoff between ops then waits in the
  // same queues. So the loader holds back until it is far enough into an op to know that the
  // workers have started on it.
  __device__ __forceinline__ void push(const void* from, int bytes) {
    const int depth = pushed_++ < shape_.shallow_slots ? shape_.shallow_depth : shape_.full_depth;
    for (; in_flight_ >= depth; --in_flight_) {
      oldest_.wait_until_filled(watchdog_);
      oldest_.advance();
    }
    next_.wait_until_emptied(watchdog_);
    if (__any_sync(kAllLanes, watchdog_.expired())) return;
    ptx::bulk_copy(next_.data(), from, bytes, next_.filled(), policy_);
    next_.advance();
    ++in_flight_;
  }

 private:
  RingCursor next_;
  RingCursor oldest_;  // of those in flight
  const RingShape& shape_;
  int in_flight_ = 0;
  int pushed_ = 0;  // of this op
  Watchdog watchdog_;
  uint64_t policy_ = ptx::evict_first_policy();
};

// A worker warp's end. Every warp acquires and releases every slot.
class RingReader {
 public:
  __device__ RingReader(DecodeShared& shared, const RingShape& shape, Watchdog& watchdog)
      : cursor_(shared, shape), watchdog_(watchdog) {}

  // The shared address of this warp's block.
  __device__ __forceinline__ uint32_t acquire() {
    cursor_.wait_until_filled(watchdog_);
    __syncwarp();
    return cursor_.data() + threadIdx.x / 32 * kBlockBytes;
  }

  __device__ __forceinline__ void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(cursor_.emptied());
    cursor_.advance();
  }

 private:
  RingCursor cursor_;
  Watchdog& watchdog_;
};

}  // namespace warpfuse::cuda
