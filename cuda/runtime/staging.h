// Pinned memory for what the host tells the GPU about a batch.
#pragma once

#include <array>

#include "core/arena.h"
#include "cuda/common/handles.h"

namespace warpfuse::cuda {

// It fills two blocks in turn, and takes one up again once the stream is done with it.
class Staging {
 public:
  // `batch_bytes` is the most that one batch takes.
  Staging(size_t batch_bytes, cudaStream_t stream) : batch_bytes_(batch_bytes), stream_(stream) {
    for (Block& block : blocks_) block.memory = allocate_pinned(block_bytes());
    arena_ = {blocks_[0].memory.get(), block_bytes()};
  }

  // Has room for a batch. All work that reads an earlier one must be in the stream by now.
  Arena& next() {
    if (arena_.used() + batch_bytes_ <= block_bytes()) return arena_;
    check(cudaEventRecord(blocks_[current_].left.get(), stream_), "submitting a step");
    current_ = 1 - current_;
    check(cudaEventSynchronize(blocks_[current_].left.get()), "submitting a step");
    return arena_ = {blocks_[current_].memory.get(), block_bytes()};
  }

 private:
  struct Block {
    PinnedMemory memory;
    Event left = make_event();
  };

  size_t block_bytes() const { return 2 * batch_bytes_; }

  size_t batch_bytes_;
  cudaStream_t stream_;
  std::array<Block, 2> blocks_;
  int current_ = 0;
  Arena arena_;
};

}  // namespace warpfuse::cuda
