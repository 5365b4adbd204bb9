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
  __device__ explicit RingCursor(const RingShape& shape)
      : offset_(shape.offset), slots_(shape.slots), slot_bytes_(shape.slot_bytes) {}

  __device__ uint32_t data() const {
    return ptx::shared_address(&decode_shared()) + offset_ + slot_ * slot_bytes_;
  }
  __device__ uint32_t filled() const {
    return ptx::shared_address(decode_shared().filled) + slot_ * 8;
  }
  __device__ uint32_t emptied() const {
    return ptx::shared_address(decode_shared().emptied) + slot_ * 8;
  }

  __device__ bool is_filled() const { return ptx::mbarrier_passed(filled(), lap_); }
  __device__ bool is_filled_now() const { return ptx::mbarrier_passed_now(filled(), lap_); }
  // True at once on the first lap.
  __device__ bool is_emptied() const { return ptx::mbarrier_passed(emptied(), lap_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++slot_ == slots_) slot_ = 0, lap_ ^= 1;
  }

 private:
  int offset_;
  int slots_;
  int slot_bytes_;
  int slot_ = 0;
  uint32_t lap_ = 0;  // its parity
};

// The loader warp's end.
class RingWriter {
 public:
  __device__ explicit RingWriter(const RingShape& shape)
      : slots_(shape.slots), next_(shape), oldest_(shape) {}

  __device__ __forceinline__ void start_op() { pushed_ = 0; }

  __device__ __forceinline__ void push(const ptx::Pieces& pieces) {
    const int depth = pushed_++ < slots_ ? kHandoffDepth : min(kStreamingDepth, slots_);
    wait_until_in_flight(depth - 1);
    spin_until([&] { return next_.is_emptied(); });
    if (__any_sync(kAllLanes, past_deadline())) return;
    ptx::bulk_copy(next_.data(), pieces, next_.filled(), policy_);
    next_.advance();
    ++in_flight_;
  }

  // Needs no deadline, since a copy always lands. The CTA must not end before it has.
  __device__ __forceinline__ void wait_until_in_flight(int most) {
#pragma unroll 1
    for (; in_flight_ > most; --in_flight_) {
      while (!oldest_.is_filled()) {
      }
      oldest_.advance();
    }
  }

 private:
  // Slots in flight. Memory streams fastest with many requests queued, but a handoff between ops
  // then waits in the same queues. So the loader holds back for an op's first lap of the ring,
  // after which it knows that the workers have started on that op.
  static constexpr int kHandoffDepth = 2;
  static constexpr int kStreamingDepth = 4;
  static_assert(kHandoffDepth <= kFewestRingSlots);

  const int slots_;
  RingCursor next_;
  RingCursor oldest_;  // of those in flight
  int in_flight_ = 0;
  int pushed_ = 0;  // of this op
  uint64_t policy_ = ptx::evict_first_policy();
};

// A worker warp's end. Every thread acquires and releases every slot.
class RingReader {
 public:
  __device__ explicit RingReader(const RingShape& shape) : cursor_(shape) {}

  // The slot's shared address. It also asks after the next slot, so that the answer, which is slow
  // to come, is there when it is needed.
  __device__ __forceinline__ uint32_t acquire() {
    if (__builtin_expect(!known_filled_, false)) spin_until([&] { return cursor_.is_filled(); });
    __syncwarp();
    const uint32_t data = cursor_.data();
    held_ = cursor_.emptied();
    cursor_.advance();
    known_filled_ = cursor_.is_filled_now();
    return data;
  }

  __device__ __forceinline__ void release() const { ptx::mbarrier_arrive(held_); }

 private:
  RingCursor cursor_;
  uint32_t held_ = 0;  // the mbarrier that frees the slot last acquired
  bool known_filled_ = false;
};

}  // namespace warpfuse::cuda
