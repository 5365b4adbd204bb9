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
    const auto [quarter] = dequantize_step<T, kCodes>(layout, block, block + kCodeBytes, step);
    return {quarter[0], quarter[2], quarter[1], quarter[3]};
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
