// A warp's block of a round in registers, with a type for each weight format.
#pragma once

#include "cuda/decode/product.cuh"
#include "cuda/decode/schedule.h"
#include "cuda/ptx/shared.cuh"
#include "cuda/stages/element.cuh"
#include "cuda/stages/unpack.cuh"

namespace warpfuse::cuda {

// What a lane adds to the address of a round.
struct BlockOffsets {
  int codes;
  int scales;
  int next_round;

  __device__ __forceinline__ static BlockOffsets of(const TileLayout& layout) {
    return {layout.block_offset(warp_index()) + lane_index() * 16,
            layout.scales_offset(warp_index()) + lane_index() / 4 * 8, layout.bytes(kWorkerWarps)};
  }
};

template <class T>
struct PlainBlock {
  static constexpr int kPerSlot = 1;
  static constexpr float kSumsFactor = 1;

  ptx::Fragment steps[kBlockSteps];

  __device__ __forceinline__ static PlainBlock load(uint32_t round, BlockOffsets /*unused*/ = {}) {
    const uint32_t block = round + warp_index() * kBlockBytes;
    return {ptx::load_fragment(block, 0), ptx::load_fragment(block, 1),
            ptx::load_fragment(block, 2), ptx::load_fragment(block, 3)};
  }

  __device__ __forceinline__ void add_product(BandSums& sums, const BandOperand& band) const {
    sums += multiply<T>(steps, band);
  }
};

// The MMAs take exact levels, and the scales are applied in FP32.
template <class T, Codes kCodes, int kGroups>
struct CodedBlock {
  using Unpack = Unpacker<T, kCodes>;
  static constexpr int kPerSlot = rounds_per_slot(kCodes);
  static constexpr float kSumsFactor = Unpack::kDivisor;  // for a tile's finished sums

  ptx::Fragment steps[kBlockSteps];
  float2 scales[kGroups];

  __device__ __forceinline__ static CodedBlock load(uint32_t round, BlockOffsets offsets) {
    ptx::Fragment words[Unpack::kStepWords];
#pragma unroll
    for (int i = 0; i < Unpack::kStepWords; ++i) {
      words[i] = ptx::load_matrices(round + offsets.codes + i * 32 * sizeof(ptx::Fragment));
    }
    CodedBlock block;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Unpack unpack(ptx::load_shared_pair(round + offsets.scales + group * kScaleSetBytes));
      block.scales[group] = unpack.scales();
#pragma unroll
      for (int step = group * kGroupSteps; step < (group + 1) * kGroupSteps; ++step) {
        const int word = step * Unpack::kStepWords;
        block.steps[step] = unpack.levels(words[word / 4].quarter + word % 4);
      }
    }
    return block;
  }

  __device__ __forceinline__ void add_product(BandSums& sums, const BandOperand& band) const {
    sums.add_scaled(multiply<T, 0, kGroupSteps>(steps, band), scales[0]);
    if constexpr (kGroups == 2) sums.add_scaled(multiply<T, kGroupSteps>(steps, band), scales[1]);
  }

 private:
  static constexpr int kGroupSteps = kBlockSteps / kGroups;
};

// Calls `visit.operator()<Block>()` with the type for a quantised layout.
template <class T, class Visitor>
__device__ __forceinline__ void with_coded_block(const TileLayout& layout, Visitor visit) {
  const auto with_groups = [&]<Codes kCodes>() {
    if (layout.has_half_groups()) return visit.template operator()<CodedBlock<T, kCodes, 2>>();
    visit.template operator()<CodedBlock<T, kCodes, 1>>();
  };
  if (layout.codes == Codes::kInt4) return with_groups.template operator()<Codes::kInt4>();
  if (layout.codes == Codes::kInt8) return with_groups.template operator()<Codes::kInt8>();
  visit.template operator()<CodedBlock<T, Codes::kFp8, 1>>();
}

}  // namespace warpfuse::cuda
