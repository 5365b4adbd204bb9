// How the GEMM takes a block of weights through shared memory, where it has kBlockBytes of room.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "cuda/stages/element.cuh"
#include "cuda/stages/unpack.cuh"

namespace warpfuse::cuda {

// Codes, then their scales. They become weights in the operands' type.
template <class T, Codes kCodes>
struct StagedWeights {
  static constexpr int kCodeBytes = kBlockElements * bits_of(kCodes) / 8;

  __device__ __forceinline__ static bool has_byte(const TileLayout& layout, int at) {
    return at < kCodeBytes + layout.scale_bytes;
  }

  // Where in its tile a byte of the staged block lies.
  __device__ __forceinline__ static int source(const TileLayout& layout, int block, int at) {
    return at + (at < kCodeBytes ? layout.block_offset(block)
                                 : layout.scales_offset(block) - kCodeBytes);
  }

  // As ptx::load_b_fragment().
  __device__ __forceinline__ static ptx::Fragment load(const TileLayout& layout, uint32_t block,
                                                       int step) {
    using Unpack = Unpacker<T, kCodes>;
    uint32_t words[Unpack::kStepWords];
#pragma unroll
    for (int i = 0; i < Unpack::kStepWords; ++i) {
      words[i] =
          ptx::load_shared(block + ((step * Unpack::kStepWords + i) * 32 + lane_index()) * 4);
    }
    const Unpack unpack(ptx::load_shared_pair(block + kCodeBytes + layout.set_offset(step * 16) +
                                              lane_index() / 4 * 8));
    const ptx::Fragment levels = unpack.levels(words);
    const auto weights = [&](int quarter) {
      const float scale =
          (quarter % 2 == 0 ? unpack.scales().x : unpack.scales().y) * Unpack::kDivisor;
      return ptx::multiply_pairs<T>(levels.quarter[quarter], pack_pair<T>(scale, scale));
    };
    return {weights(0), weights(2), weights(1), weights(3)};
  }
};

template <class T>
struct StagedWeights<T, Codes::kNone> {
  __device__ __forceinline__ static bool has_byte(const TileLayout& /*layout*/, int /*at*/) {
    return true;
  }

  __device__ __forceinline__ static int source(const TileLayout& /*layout*/, int block, int at) {
    return block * kBlockBytes + at;
  }

  __device__ __forceinline__ static ptx::Fragment load(const TileLayout& /*layout*/, uint32_t block,
                                                       int step) {
    return ptx::load_b_fragment(block, step);
  }
};

}  // namespace warpfuse::cuda
