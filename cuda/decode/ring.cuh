// The ring of shared-memory slots through which weights and cached tokens reach the workers.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/decode/watchdog.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/stages/element.cuh"

namespace warpfuse::cuda {

// A place in the endless sequence of slots.
class RingCursor {
 public:
  __device__ explicit RingCursor(const RingShape& shape) : offset_(shape.offset), slots_(shape.slots) {}

  __device__ uint32_t data() const { return ptx::shared_address(&decode_shared()) + offset_ + slot_ * kSlotBytes; }
  __device__ uint32_t filled() const { return ptx::shared_address(decode_shared().filled) + slot_ * 8; }
  __device__ uint32_t emptied() const { return ptx::shared_address(decode_shared().emptied) + slot_ * 8; }

  __device__ __forceinline__ void wait_until_filled() const {
    spin_until([&] { return ptx::mbarrier_passed(filled(), lap_); });
  }

  // Passes at once on the first lap.
  __device__ __forceinline__ void wait_until_emptied() const {
    spin_until([&] { return ptx::mbarrier_passed(emptied(), lap_ ^ 1); });
  }

  __device__ __forceinline__ void advance() {
    if (++slot_ == slots_) slot_ = 0, lap_ ^= 1;
  }

 private:
  int offset_;
  int slots_;
  int slot_ = 0;
  uint32_t lap_ = 0;  // its parity
};

// The loader warp's end.
class RingWriter {
 public:
  __device__ explicit RingWriter(const RingShape& shape) : shape_(shape), next_(shape), oldest_(shape) {}

  __device__ __forceinline__ void start_op() { pushed_ = 0; }

  // Memory streams fastest with many requests queued, but a handoff between ops then waits in the
  // same queues. So the loader holds back until it is far enough into an op to know that the
  // workers have started on it.
  __device__ __forceinline__ void push(const void* from, int bytes) {
    const int depth = pushed_++ < shape_.shallow_slots ? shape_.shallow_depth : shape_.full_depth;
#pragma unroll 1
    for (; in_flight_ >= depth; --in_flight_) {
      oldest_.wait_until_filled();
      oldest_.advance();
    }
    next_.wait_until_emptied();
    if (__any_sync(kAllLanes, past_deadline())) return;
    ptx::bulk_copy(next_.data(), from, bytes, next_.filled(), policy_);
    next_.advance();
    ++in_flight_;
  }

 private:
  const RingShape shape_;
  RingCursor next_;
  RingCursor oldest_;  // of those in flight
  int in_flight_ = 0;
  int pushed_ = 0;  // of this op
  uint64_t policy_ = ptx::evict_first_policy();
};

// A worker warp's end. Every warp acquires and releases every slot.
class RingReader {
 public:
  __device__ explicit RingReader(const RingShape& shape) : cursor_(shape) {}

  // The shared address of this warp's block.
  __device__ __forceinline__ uint32_t acquire() {
    cursor_.wait_until_filled();
    __syncwarp();
    return cursor_.data() + warp_index() * kBlockBytes;
  }

  __device__ __forceinline__ void release() {
    __syncwarp();
    if (lane_index() == 0) ptx::mbarrier_arrive(cursor_.emptied());
    cursor_.advance();
  }

 private:
  RingCursor cursor_;
};

}  // namespace warpfuse::cuda
