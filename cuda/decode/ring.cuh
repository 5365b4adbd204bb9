// The pipeline through which weights and cached tokens reach the workers: a ring of shared-memory
// buffers, each with a "full" and an "empty" mbarrier.
#pragma once

#include "cuda/common/ptx/copy.cuh"
#include "cuda/decode/decode.h"
#include "cuda/decode/watchdog.cuh"

namespace warpfuse::cuda {

// The whole CTA calls it, ahead of a barrier.
__device__ __forceinline__ void set_up_ring() {
  DecodeShared& shared = decode_shared();
  if (threadIdx.x < kMaxRingBuffers) {
    ptx::mbarrier_init(ptx::shared_address(shared.full + threadIdx.x), ptx::kBulkCopyArrivals);
    ptx::mbarrier_init(ptx::shared_address(shared.empty + threadIdx.x), kWorkerThreads);
    ptx::fence_proxy_async();
  }
  if (threadIdx.x == 0) shared.past_deadline = 0;
}

// A pipeline stage and its mbarrier phase.
class RingCursor {
 public:
  __device__ explicit RingCursor(const RingShape& shape)
      : offset_(shape.offset), buffers_(shape.buffers), buffer_bytes_(shape.buffer_bytes) {}

  __device__ uint32_t data() const {
    return ptx::shared_address(&decode_shared()) + offset_ + index_ * buffer_bytes_;
  }
  __device__ uint32_t full() const {
    return ptx::shared_address(decode_shared().full) + index_ * 8;
  }
  __device__ uint32_t empty() const {
    return ptx::shared_address(decode_shared().empty) + index_ * 8;
  }

  __device__ bool is_full() const { return ptx::mbarrier_try_wait(full(), phase_); }
  __device__ bool is_full_now() const { return ptx::mbarrier_test_wait(full(), phase_); }
  // True at once on the first time round.
  __device__ bool is_empty() const { return ptx::mbarrier_try_wait(empty(), phase_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++index_ == buffers_) index_ = 0, phase_ ^= 1;
  }

 private:
  int offset_;
  int buffers_;
  int buffer_bytes_;
  int index_ = 0;
  uint32_t phase_ = 0;
};

// Copies in flight. Memory streams fastest with many requests queued, but a handoff between ops
// then waits in the same queues. So the loader holds back until an op has been once round the ring,
// after which it knows that the workers have started on that op.
inline constexpr int kHandoffDepth = 2;
inline constexpr int kStreamingDepth = 4;
static_assert(kHandoffDepth <= kFewestRingBuffers);

// The loader warp's end.
class RingProducer {
 public:
  __device__ RingProducer(const RingShape& shape, int handoff_depth,
                          int streaming_depth = kStreamingDepth)
      : buffers_(shape.buffers),
        handoff_depth_(handoff_depth),
        streaming_depth_(streaming_depth),
        next_(shape),
        oldest_(shape) {}

  __device__ __forceinline__ void start_op() { pushed_ = 0; }

  template <class Copy = ptx::StridedCopy>
  __device__ __forceinline__ void push(const Copy& copy) {
    const int depth = pushed_++ < buffers_ ? handoff_depth_ : min(streaming_depth_, buffers_);
    wait_until_in_flight(depth - 1);
    spin_until([&] { return next_.is_empty(); });
    if (__any_sync(kAllLanes, past_deadline())) return;
    ptx::bulk_copy(next_.data(), copy, next_.full(), policy_);
    next_.advance();
    ++in_flight_;
  }

  // Needs no deadline, since a copy always lands. The CTA must not end before it has.
  __device__ __forceinline__ void wait_until_in_flight(int most) {
#pragma unroll 1
    for (; in_flight_ > most; --in_flight_) {
      while (!oldest_.is_full()) {
      }
      oldest_.advance();
    }
  }

 private:
  const int buffers_;
  const int handoff_depth_, streaming_depth_;
  RingCursor next_;
  RingCursor oldest_;  // of those in flight
  int in_flight_ = 0;
  int pushed_ = 0;  // of this op
  uint64_t policy_ = ptx::evict_first_policy();
};

// A worker warp's end. Every thread acquires and releases every buffer.
class RingConsumer {
 public:
  __device__ explicit RingConsumer(const RingShape& shape) : cursor_(shape) {}

  // The buffer's shared address. It also polls the next buffer's mbarrier early, so that the
  // answer, which is slow to come, is there when it is needed.
  __device__ __forceinline__ uint32_t acquire() {
    if (__builtin_expect(!known_full_, false)) spin_until([&] { return cursor_.is_full(); });
    __syncwarp();
    const uint32_t data = cursor_.data();
    held_ = cursor_.empty();
    cursor_.advance();
    known_full_ = cursor_.is_full_now();
    return data;
  }

  __device__ __forceinline__ void release() const { ptx::mbarrier_arrive(held_); }

 private:
  RingCursor cursor_;
  uint32_t held_ = 0;  // the mbarrier that frees the buffer last acquired
  bool known_full_ = false;
};

}  // namespace warpfuse::cuda
