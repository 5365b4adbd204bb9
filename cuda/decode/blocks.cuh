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

// A lane's share of a turn's blocks as they are stored, in any format.
struct StoredWords {
  ptx::Fragment weights[rounds_per_turn(Codes::kNone) * kBlockSteps];
  uint2 scales[rounds_per_turn(Codes::kInt4) * 2];
};

// Each type fetches a round's block into place `index` of the words, is made from those, and
// multiplies.

template <class T>
class PlainBlock {
 public:
  static constexpr Codes kFormat = Codes::kNone;
  static constexpr float kSumsFactor = 1;

  struct Product {
    BandSums sums;

    __device__ __forceinline__ void add_to(BandSums& total) const { total += sums; }
  };

  __device__ __forceinline__ static void fetch(StoredWords& words, uint32_t round, int index,
                                               BlockOffsets /*offsets*/) {
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      words.weights[index * kBlockSteps + step] =
          ptx::load_fragment(round + warp_index() * kBlockBytes, step);
    }
  }

  __device__ __forceinline__ PlainBlock(const StoredWords& words, int index) {
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step)
      steps_[step] = words.weights[index * kBlockSteps + step];
  }

  __device__ __forceinline__ void scale_columns(const BandOperand& factors) {
    multiply_columns<T>(steps_, factors);
  }

  __device__ __forceinline__ Product times(const BandOperand& band) const {
    return {multiply<T, 0, kBlockSteps>(steps_, band)};
  }

 private:
  ptx::Fragment steps_[kBlockSteps];
};

// The MMAs take exact levels, and the scales are applied in FP32.
template <class T, Codes kCodes, int kGroups>
class CodedBlock {
  using Unpack = Unpacker<T, kCodes>;

 public:
  static constexpr Codes kFormat = kCodes;
  static constexpr float kSumsFactor = Unpack::kDivisor;  // for a tile's finished sums

  struct Product {
    BandSums sums[kGroups];
    float2 scales[kGroups];

    __device__ __forceinline__ void add_to(BandSums& total) const {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) total.add_scaled(sums[group], scales[group]);
    }
  };

  __device__ __forceinline__ static void fetch(StoredWords& words, uint32_t round, int index,
                                               BlockOffsets offsets) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      words.scales[index * kGroups + group] =
          ptx::load_shared_pair(round + offsets.scales + group * kScaleSetBytes);
    }
#pragma unroll
    for (int i = 0; i < Unpack::kStepWords; ++i) {
      words.weights[index * Unpack::kStepWords + i] =
          ptx::load_matrices(round + offsets.codes + i * 32 * sizeof(ptx::Fragment));
    }
  }

  __device__ __forceinline__ CodedBlock(const StoredWords& words, int index) {
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      const Unpack unpack(words.scales[index * kGroups + step / kGroupSteps]);
      const int word = (index * kBlockSteps + step) * Unpack::kStepWords;
      steps_[step] = unpack.levels(words.weights[word / 4].quarter + word % 4);
      scales_[step / kGroupSteps] = unpack.scales();
    }
  }

  __device__ __forceinline__ void scale_columns(const BandOperand& factors) {
    multiply_columns<T>(steps_, factors);
  }

  __device__ __forceinline__ Product times(const BandOperand& band) const {
    const BandSums first = multiply<T, 0, kGroupSteps>(steps_, band);
    if constexpr (kGroups == 1) {
      return {{first}, {scales_[0]}};
    } else {
      return {{first, multiply<T, kGroupSteps, kBlockSteps>(steps_, band)},
              {scales_[0], scales_[1]}};
    }
  }

 private:
  static constexpr int kGroupSteps = kBlockSteps / kGroups;

  ptx::Fragment steps_[kBlockSteps];
  float2 scales_[kGroups];
};

// Calls `visit.operator()<Block>()` with the type for a layout.
template <class T, class Visitor>
__device__ __forceinline__ void with_block_type(const TileLayout& layout, Visitor visit) {
  const auto with_groups = [&]<Codes kCodes>() {
    if (layout.has_half_groups()) return visit.template operator()<CodedBlock<T, kCodes, 2>>();
    visit.template operator()<CodedBlock<T, kCodes, 1>>();
  };
  if (layout.codes == Codes::kNone) return visit.template operator()<PlainBlock<T>>();
  if (layout.codes == Codes::kInt4) return with_groups.template operator()<Codes::kInt4>();
  if (layout.codes == Codes::kInt8) return with_groups.template operator()<Codes::kInt8>();
  visit.template operator()<CodedBlock<T, Codes::kFp8, 1>>();
}

}  // namespace warpfuse::cuda
