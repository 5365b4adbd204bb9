// What the kernels of the chunked delta rule share. sm80_chunked.cu has the maths.
#pragma once

#include "cuda/common/pass.h"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/recurrence/head_inputs.cuh"

namespace warpfuse::cuda {

inline constexpr int kChunkBlocks = kChunkTokens / kBlockRows;
inline constexpr int kDeltaSteps = kDeltaSize / 16;  // of an MMA
static_assert(kChunkTokens == kBlockColumns);

// A chunk's rows by 64 columns in 16 bits, as swizzled blocks.
inline constexpr int kPanelBytes = kChunkBlocks * kBlockBytes;

// Eight channels of a row.
template <class T>
struct alignas(16) Octet {
  Pair<T> pairs[4];

  __device__ __forceinline__ float operator[](int i) const {
    const float2 pair = unpack_pair<T>(pairs[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }

  template <class Element>
  __device__ __forceinline__ static Octet of(Element element) {
    Octet result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.pairs[i] = pack_pair<T>(element(2 * i), element(2 * i + 1));
    return result;
  }
};

inline constexpr int kHeadOctets = kDeltaSize / 8;

// γ and γ_last / γ, of one row.
struct alignas(8) Decays {
  float from_start, to_end;
};

template <class T>
struct ChunkArguments {
  RecurrenceOp op;
  Pass pass;
  int tile_chunks;  // in each of the pass's tiles

  // By row, with the heads padded. The values' place later has the heads' outputs.
  T* heads;        // [row][queries, keys, values][kDeltaSize]
  T* triangles;    // [row j][value head][W, P][row i of the chunk]
  Decays* decays;  // [row][value head]

  __device__ __forceinline__ int head_pitch() const {
    return (2 * op.shape.key_heads + op.shape.value_heads) * kDeltaSize;
  }

  // `part` counts the query, the key and the value of a value head.
  __device__ __forceinline__ T* head_of(int row, int head, int part) const {
    const int index = part * op.shape.key_heads + (part == 2 ? head : op.group.divide(head));
    return heads + widening_multiply(row, head_pitch()) + index * kDeltaSize;
  }

  __device__ __forceinline__ size_t place_of(int row, int head) const {
    return widening_multiply(row, op.shape.value_heads) + head;
  }
};

// The inputs of eight of a head's channels, around a row of the pass.
template <class T>
class OctetInputs {
 public:
  __device__ __forceinline__ OctetInputs(const RecurrenceOp& op, const Row& row, int head,
                                         int padded)
      : row_(row),
        channel_(Channel::of(op, head, padded)),
        pitch_(op.channels.pitch),
        in_pass_(op.channels.row<T>(row.residual) + channel_.index),
        source_(op.tables.block<T>(row.slot, kSourceState, op.first_block + head)),
        padded_(padded) {}

  __device__ __forceinline__ Channel channel() const { return channel_; }

  // Of a row of the pass, `offset` after this one.
  __device__ __forceinline__ Octet<T> in_pass(int offset) const {
    return load(in_pass_ + offset * pitch_, true);
  }

  // Of any row, which may lie before the pass, in the state that the sequence starts from.
  __device__ __forceinline__ Octet<T> at(int offset) const {
    const int position = row_.position + offset;
    return load(position < row_.first_fresh ? source_.inputs_at(position).channels + padded_
                                            : in_pass_ + offset * pitch_,
                position >= 0);
  }

 private:
  __device__ __forceinline__ Octet<T> load(const T* from, bool wanted) const {
    return ptx::load_if<Octet<T>>(wanted && channel_.exists, from);
  }

  const Row& row_;
  const Channel channel_;
  const int pitch_;
  const T* const in_pass_;
  StateBlock<T>& source_;
  const int padded_;
};

}  // namespace warpfuse::cuda
