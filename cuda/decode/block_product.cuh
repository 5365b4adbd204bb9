// One block of weights times 8 rows, in registers: the step that every decode product is made of.
// Weights are the MMA's A operand and rows its B operand, so no row affects another.
#pragma once

#include "cuda/common/dequantize.cuh"
#include "cuda/common/target.h"
#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

// The B fragments of 8 rows by 64 columns. Register q of half h has the 8 columns from 32h + 8q on.
struct RowFragments {
  ptx::Fragment half[2];
};

// Lane 4g + t holds pair g of a tile's outputs, for rows 2t and 2t + 1.
struct Accumulator {
  float value[4];

  __device__ __forceinline__ float2 pair(int row) const { return {value[row], value[row + 2]}; }

  __device__ __forceinline__ void operator+=(const Accumulator& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) value[i] += other.value[i];
  }

  __device__ __forceinline__ void add_scaled(const Accumulator& other, float2 scales) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      value[i] = fmaf(other.value[i], i < 2 ? scales.x : scales.y, value[i]);
  }

  __device__ __forceinline__ void operator*=(float factor) {
#pragma unroll
    for (float& sum : value) sum *= factor;
  }
};

template <class T>
__device__ __forceinline__ void multiply_step(Accumulator& sums, const ptx::Fragment& weights,
                                              const RowFragments& rows, int step) {
  const auto& reg = rows.half[step / 2].reg;
  ptx::mma<T>(sums.value, weights, reg[step % 2 * 2], reg[step % 2 * 2 + 1]);
}

// MMA steps kFirst to kEnd of a block. It starts from zero, so that the MMAs of several blocks can
// overlap, and so that each quantisation group can have its scale.
template <class T, int kFirst, int kEnd>
__device__ __forceinline__ Accumulator multiply(const ptx::Fragment (&weights)[kBlockSteps],
                                                const RowFragments& rows) {
  Accumulator sums = {{0, 0, 0, 0}};
#pragma unroll
  for (int step = kFirst; step < kEnd; ++step) multiply_step<T>(sums, weights[step], rows, step);
  return sums;
}

// `factors` has the same row eight times.
template <class T>
__device__ __forceinline__ void multiply_columns(ptx::Fragment (&weights)[kBlockSteps],
                                                 const RowFragments& factors) {
#pragma unroll
  for (int i = 0; i < 4 * kBlockSteps; ++i) {
    uint32_t& pair = weights[i / 4].reg[i % 4];
    pair = ptx::multiply_pairs<T>(pair, factors.half[i / 8].reg[i / 2 % 4]);
  }
}

// What a lane adds to the shared address of a K iteration's blocks.
struct BlockOffsets {
  int codes;
  int scales;
  int last_set;  // from `scales`
  int next_iteration;

  __device__ __forceinline__ static BlockOffsets of(const TileLayout& layout) {
    return {layout.block_offset(warp_index()) + lane_index() * 16,
            layout.scales_offset(warp_index()) + lane_index() / 4 * 8, layout.last_set(),
            layout.bytes(kWorkerWarps)};
  }
};

// A thread's fragments of up to k_unroll() blocks, as they are stored in any format. One set of
// registers serves all formats, so that they can be loaded before the format's loop is entered.
struct WeightFragments {
  ptx::Fragment weights[k_unroll(QuantType::kNone) * kBlockSteps];
  uint2 scales[8];
};

// An MMA's weights, and which 16 of the block's inputs they meet.
struct MmaStep {
  ptx::Fragment weights;
  int inputs;
};

// A block type loads a warp's block into place `index` of the fragments, is made from those, and
// multiplies. For wgmma it gives its steps and scales instead: a block has kGroups products, each
// of kGroupSteps steps.

template <class T>
class PlainBlock {
 public:
  static constexpr QuantType kType = QuantType::kNone;
  static constexpr int kGroups = 1;
  static constexpr int kGroupSteps = kBlockSteps;
  static constexpr float kSumsFactor = 1;

  __device__ static constexpr int scale_bytes(const TileLayout& /*layout*/) { return 0; }

  struct Product {
    Accumulator sums;

    __device__ __forceinline__ void add_to(Accumulator& total) const { total += sums; }
  };

  __device__ __forceinline__ static void load(WeightFragments& to, uint32_t blocks, int index,
                                              BlockOffsets /*offsets*/) {
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      to.weights[index * kBlockSteps + step] =
          ptx::load_fragment(blocks + warp_index() * kBlockBytes, step);
    }
  }

  __device__ __forceinline__ PlainBlock(const WeightFragments& stored, int index) {
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step)
      steps_[step] = stored.weights[index * kBlockSteps + step];
  }

  __device__ __forceinline__ void scale_columns(const RowFragments& factors) {
    multiply_columns<T>(steps_, factors);
  }

  __device__ __forceinline__ Product times(const RowFragments& rows) const {
    return {multiply<T, 0, kBlockSteps>(steps_, rows)};
  }

  __device__ __forceinline__ MmaStep step(int /*group*/, int index) const {
    return {steps_[index], index};
  }
  __device__ __forceinline__ float2 scales(int /*group*/) const { return {1, 1}; }

 private:
  ptx::Fragment steps_[kBlockSteps];
};

// The MMAs take exact levels, and the scales of its kGroups groups are applied in FP32.
template <class T, QuantType kQuantType, int kBlockGroups>
class QuantizedBlock {
  using Unpack = Dequantizer<T, kQuantType>;

 public:
  static constexpr QuantType kType = kQuantType;
  static constexpr int kGroups = kBlockGroups;
  static constexpr int kGroupSteps = kBlockSteps / kGroups;
  static constexpr float kSumsFactor = Unpack::kDivisor;  // for a tile's finished sums
  static_assert(k_unroll(kType) * kGroups * sizeof(uint2) <= sizeof(WeightFragments::scales));

  __device__ static constexpr int scale_bytes(const TileLayout& /*layout*/) {
    return kGroups * kBlockRows * traits_of(kType).group_scale_bytes();
  }

  struct Product {
    Accumulator sums[kGroups];
    float2 scales[kGroups];

    __device__ __forceinline__ void add_to(Accumulator& total) const {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) total.add_scaled(sums[group], scales[group]);
    }
  };

  __device__ __forceinline__ static void load(WeightFragments& to, uint32_t blocks, int index,
                                              BlockOffsets offsets) {
    // A pair of outputs has one word of MXFP4's scales, where it has two of others
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      to.scales[index * kGroups + group] =
          kType == QuantType::kMxfp4
              ? widen_e8m0(ptx::load_shared(blocks + offsets.scales - lane_index() / 4 * 4), group)
              : ptx::load_shared_pair(blocks + offsets.scales + group * kScaleSetBytes);
    }
#pragma unroll
    for (int i = 0; i < Unpack::kStepWords; ++i) {
      to.weights[index * Unpack::kStepWords + i] =
          ptx::ldmatrix(blocks + offsets.codes + i * 32 * sizeof(ptx::Fragment));
    }
  }

  __device__ __forceinline__ QuantizedBlock(const WeightFragments& stored, int index) {
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      const Unpack unpack(stored.scales[index * kGroups + step / kGroupSteps]);
      const int word = (index * kBlockSteps + step) * Unpack::kStepWords;
      steps_[step] = unpack.levels(stored.weights[word / 4].reg + word % 4);
      scales_[step / kGroupSteps] = unpack.scales();
    }
  }

  __device__ __forceinline__ void scale_columns(const RowFragments& factors) {
    multiply_columns<T>(steps_, factors);
  }

  __device__ __forceinline__ Product times(const RowFragments& rows) const {
    const Accumulator first = multiply<T, 0, kGroupSteps>(steps_, rows);
    if constexpr (kGroups == 1) {
      return {{first}, {scales_[0]}};
    } else {
      return {{first, multiply<T, kGroupSteps, kBlockSteps>(steps_, rows)},
              {scales_[0], scales_[1]}};
    }
  }

  __device__ __forceinline__ MmaStep step(int group, int index) const {
    return {steps_[group * kGroupSteps + index], group * kGroupSteps + index};
  }
  __device__ __forceinline__ float2 scales(int group) const { return scales_[group]; }

 private:
  ptx::Fragment steps_[kBlockSteps];
  float2 scales_[kGroups];
};

// The same with a product for each subgroup. A subgroup's minimum is the scale of one more product,
// which adds up its inputs. So many would not fit in registers, so a block adds them up at once.
template <class T, QuantType kQuantType>
class SubscaledBlock {
  using Levels = SubscaledLevels<T, kQuantType, zero_code(kQuantType)>;
  using Words = SubscaleWords<kQuantType>;
  static constexpr int kSubgroups = kBlockColumns / traits_of(kQuantType).subgroup;
  static constexpr int kTerms = has_minima(kQuantType) ? 2 : 1;  // of a subgroup

 public:
  static constexpr QuantType kType = kQuantType;
  static constexpr int kGroups = kSubgroups * kTerms;
  static constexpr int kGroupSteps = kBlockSteps / kSubgroups;
  static constexpr float kSumsFactor = Dequantizer<T, kType>::kDivisor;
  static_assert(k_unroll(kType) * Words::kSets * sizeof(uint2) <= sizeof(WeightFragments::scales));

  __device__ static constexpr int scale_bytes(const TileLayout& layout) {
    return kType == kTypeOfHalfGroups ? layout.scale_bytes : Words::kSets * kScaleSetBytes;
  }

  using Product = typename PlainBlock<T>::Product;

  __device__ __forceinline__ static void load(WeightFragments& to, uint32_t blocks, int index,
                                              BlockOffsets offsets) {
    Words::load(to.scales + index * Words::kSets, blocks + offsets.scales,
                blocks + offsets.scales + offsets.last_set);
    to.weights[index * kFragments] = ptx::ldmatrix(blocks + offsets.codes);
    ptx::ldmatrix_into<Levels::kHighBits>(to.weights[index * kFragments + 1],
                                          blocks + offsets.codes + 32 * sizeof(ptx::Fragment));
  }

  __device__ __forceinline__ SubscaledBlock(const WeightFragments& stored, int index) {
    const ptx::Fragment* codes = stored.weights + index * kFragments;
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      const uint32_t high_bits = kFragments > 1 ? codes[1].reg[Levels::high_word(step)] : 0;
      steps_[step] = Levels::of(codes[0].reg[step], high_bits, step);
    }
#pragma unroll
    for (int set = 0; set < Words::kSets; ++set)
      words_[set] = stored.scales[index * Words::kSets + set];
  }

  __device__ __forceinline__ Product times(const RowFragments& rows) const {
    Accumulator total = {{0, 0, 0, 0}};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Accumulator sums = {{0, 0, 0, 0}};
#pragma unroll
      for (int index = 0; index < kGroupSteps; ++index) {
        const auto [weights, inputs] = step(group, index);
        multiply_step<T>(sums, weights, rows, inputs);
      }
      total.add_scaled(sums, scales(group));
    }
    return {total};
  }

  __device__ __forceinline__ MmaStep step(int group, int index) const {
    const int inputs = group / kTerms * kGroupSteps + index;
    if (group % kTerms == 0) return {steps_[inputs], inputs};
    const uint32_t minus_one = pack_pair<T>(-1 / kSumsFactor, -1 / kSumsFactor);
    return {{minus_one, minus_one, minus_one, minus_one}, inputs};
  }

  __device__ __forceinline__ float2 scales(int group) const {
    const auto of = [&](int output) {
      const StepScale own = Words::scale(words_, output, group / kTerms * kGroupSteps);
      return group % kTerms == 0 ? own.scale : own.minimum;
    };
    return {of(0), of(1)};
  }

 private:
  static constexpr int kFragments = Levels::kHighBits > 0 ? 2 : 1;

  ptx::Fragment steps_[kBlockSteps];
  uint2 words_[Words::kSets];
};

// Whether a loop branches ahead of each product of such a block. The compiler would otherwise
// interleave them, and run out of registers. The limit is higher on sm_90a, whose workers get more.
template <class Block>
inline constexpr bool kBranchesPerProduct = Block::kGroups > (kCompiledForSm90 ? kBlockSteps : 2);

// A warp's blocks of one unrolled K step, from the ring. A tile's last step may have fewer buffers.
template <class Block, class Ring>
__device__ __forceinline__ void load_k_step(WeightFragments& to, Ring& ring, BlockOffsets offsets,
                                            int iterations_left) {
  constexpr int kPerBuffer = iterations_per_buffer(Block::kType);
#pragma unroll
  for (int first = 0; first < k_unroll(Block::kType); first += kPerBuffer) {
    if (first > 0 && first >= iterations_left) break;
    const uint32_t buffer = ring.acquire();
#pragma unroll
    for (int i = 0; i < kPerBuffer; ++i)
      Block::load(to, buffer + i * offsets.next_iteration, first + i, offsets);
    ring.release();
  }
}

// Calls `visit.operator()<Block>()` with the block type for a layout.
template <class T, unsigned kStored = 0, class Visitor>
__device__ __forceinline__ void with_block_type(const TileLayout& layout, Visitor visit) {
  with_packed_type<kStored>(layout.type, [&]<QuantType kType>() WARPFUSE_INLINE {
    if constexpr (kType == QuantType::kNone) {
      visit.template operator()<PlainBlock<T>>();
    } else if constexpr (traits_of(kType).subgroup > 0) {
      visit.template operator()<SubscaledBlock<T, kType>>();
    } else if constexpr (kType == QuantType::kMxfp4) {
      visit.template operator()<QuantizedBlock<T, kType, 2>>();
    } else {
      if constexpr (traits_of(kType).smallest_group < kBlockColumns) {
        if (layout.has_several_sets())
          return visit.template operator()<QuantizedBlock<T, kType, 2>>();
      }
      visit.template operator()<QuantizedBlock<T, kType, 1>>();
    }
  });
}

}  // namespace warpfuse::cuda
