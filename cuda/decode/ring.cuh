// The ring of shared-memory slots through which weights and cached tokens reach the workers.
#pragma once

#include "cuda/decode/shared_memory.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/stages/watchdog.cuh"

namespace warpfuse::cuda {

// A place in the endless sequence of slots.
class RingCursor {
 public:
  __device__ RingCursor(DecodeShared& shared, int slots)
      : base_(ptx::shared_address(&shared)), slots_(slots) {}

  __device__ uint32_t data() const { return base_ + sizeof(DecodeShared) + slot_ * kSlotBytes; }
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
    if (++slot_ == slots_) slot_ = 0, lap_ ^= 1;
  }

 private:
  uint32_t base_;
  int slots_;
  int slot_ = 0;
  uint32_t lap_ = 0;  // its parity
};

__device__ __forceinline__ void initialise_ring(DecodeShared& shared) {
  if (threadIdx.x >= kMaxRingSlots) return;
  ptx::mbarrier_init(ptx::shared_address(shared.filled + threadIdx.x), ptx::kBulkCopyArrivals);
  ptx::mbarrier_init(ptx::shared_address(shared.emptied + threadIdx.x), kWorkerWarps);
}

// The loader warp's end. It asks for only a few slots at a time, however many are free: more would
// not stream faster, and the workers' own loads would queue behind them.
class RingWriter {
 public:
  __device__ RingWriter(DecodeShared& shared, int slots, int slots_in_flight, const SpinLimit& limit)
      : next_(shared, slots), oldest_(next_), credit_(slots_in_flight), watchdog_(limit) {}

  __device__ __forceinline__ void push(const void* from, int bytes) {
    if (credit_ > 0) {
      --credit_;
    } else {
      oldest_.wait_until_filled(watchdog_);
      oldest_.advance();
    }
    next_.wait_until_emptied(watchdog_);
    if (__any_sync(kAllLanes, watchdog_.expired())) return;
    ptx::bulk_copy(next_.data(), from, bytes, next_.filled(), policy_);
    next_.advance();
  }

 private:
  RingCursor next_;
  RingCursor oldest_;  // of those in flight
  int credit_;
  Watchdog watchdog_;
  uint64_t policy_ = ptx::evict_first_policy();
};

// A worker warp's end. Every warp acquires and releases every slot.
class RingReader {
 public:
  __device__ RingReader(DecodeShared& shared, int slots, const SpinLimit& limit)
      : cursor_(shared, slots), watchdog_(limit) {}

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
  Watchdog watchdog_;
};

}  // namespace warpfuse::cuda
