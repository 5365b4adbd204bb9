// Where the blocks of a recurrent state lie in the pool, and what one holds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/math.h"
#include "model/batch.h"
#include "model/spec.h"

namespace warpfuse::cuda {

// Every head of the delta rule is padded with zeros to this size.
inline constexpr int kDeltaSize = kMaxDeltaHeadSize;

// A value head's inputs to the convolution: its query, its key and its value.
inline constexpr int kHeadChannels = 3 * kDeltaSize;

// One value head's. It has its own copy of the query's and the key's inputs, so no two CTAs share
// any of it.
template <class T>
struct alignas(128) StateBlock {
  struct alignas(16) Inputs {
    T channels[kHeadChannels];
    T b, a;
  };

  float state[kDeltaSize][kDeltaSize];  // [key element][value element]
  Inputs kept[kKeptInputs];

  WARPFUSE_HOST_DEVICE Inputs& inputs_at(unsigned position) { return kept[position % kKeptInputs]; }
};

constexpr size_t state_block_bytes(size_t element_bytes) {
  return element_bytes == sizeof(float) ? sizeof(StateBlock<float>) : sizeof(StateBlock<uint16_t>);
}

// A slot's table lists the pages of each of these in turn, and then the snapshots' positions.
enum StateCopy : int {
  kOwnState,
  kSourceState,  // the same pages, unless a prompt starts from a snapshot
  kFirstSnapshot,
  kStateCopies = kFirstSnapshot + kMaxSnapshots,
};

struct StateTables {
  std::byte* pool;
  const int32_t* entries;  // [slot][pitch()]
  unsigned page_bytes;
  int pages;        // of one state
  int page_blocks;  // in each of them

  WARPFUSE_HOST_DEVICE int pitch() const { return kStateCopies * pages + kMaxSnapshots; }

#ifdef __CUDACC__
  template <class T>
  __device__ __forceinline__ StateBlock<T>& block(int slot, int copy, unsigned index) const {
    const size_t page = __ldg(entries + slot * pitch() + copy * pages + index / page_blocks);
    return reinterpret_cast<StateBlock<T>*>(pool + page * page_bytes)[index % page_blocks];
  }

  // 0 for one that is not wanted.
  __device__ __forceinline__ int snapshot_position(int slot, int snapshot) const {
    return __ldg(entries + slot * pitch() + kStateCopies * pages + snapshot);
  }
#endif
};

}  // namespace warpfuse::cuda
