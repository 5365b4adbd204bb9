// From codes to an MMA's operand, in registers.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/common/packed_matrix.h"
#include "cuda/common/ptx/math.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/subscales.cuh"

namespace warpfuse::cuda {

// Turns codes into levels: weights before their scale, so an integer code minus its zero point. It
// is made from the GroupScale words of a lane's pair of outputs.
//
// No conversion instruction is needed. A byte in the low bits of a 16-bit float is a subnormal
// number that is proportional to it, in BF16 too. One FMA scales two of those into the normal range
// and subtracts the zero point, exactly.
template <class T, QuantType kType>
class Dequantizer {
  static constexpr QuantTraits kTraits = traits_of(kType);
  static constexpr int kBits = packed_bits(kType);
  static constexpr bool kInteger = kTraits.kind == CodeKind::kInteger;
  static constexpr bool kE2m1 = kTraits.kind == CodeKind::kE2m1;
  static_assert(kBits >= 4 && kBits <= 8 && kBits != 7);
  static constexpr int kZeroShift = std::countr_zero(static_cast<unsigned>(kTraits.zero_steps));

  static constexpr bool kHalf = std::is_same_v<T, __half>;
  static constexpr int kMantissaBits = kHalf ? 10 : 7;
  static constexpr int kBias = kHalf ? 15 : 127;

 public:
  static constexpr int kStepWords = kBits / 4;

  static constexpr float kDivisor = level_divisor(kType, kHalf);

  __device__ __forceinline__ explicit Dequantizer(uint2 groups)
      : scales_{GroupScale{groups.x}.scale(), GroupScale{groups.y}.scale()},
        minus_zeros_{minus_zero(groups.x), minus_zero(groups.y)} {}

  __device__ __forceinline__ float2 scales() const { return scales_; }

  // `words` are the lane's for one MMA step of 16 inputs. Any high bits come second, shifted down.
  __device__ __forceinline__ ptx::Fragment levels(const uint32_t* words) const {
    ptx::Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment.reg[i] = level_pair(words, i % 2, i / 2);
    return fragment;
  }

 private:
  // 2 to the exponent, in both halves of a word.
  __device__ static constexpr uint32_t power(int exponent) {
    return ((exponent + kBias) << kMantissaBits) * 0x10001U;
  }
  __device__ static constexpr uint32_t negated(uint32_t pair) { return pair ^ 0x80008000U; }

  __device__ __forceinline__ static uint32_t minus_zero(uint32_t group) {
    return ptx::multiply_pairs<T>(ptx::permute(group, 0x4040), negated(power(kBias - kZeroShift)));
  }

  __device__ __forceinline__ uint32_t level_pair(const uint32_t* words, int output,
                                                 int right) const {
    if constexpr (kInteger && kBits == 4) {
      // The second output's nibbles stay where they are, and the FMA's factor shifts them.
      const uint32_t nibbles = words[0] >> 8 * right & 0x000f000fU << 4 * output;
      return ptx::fma_pairs<T>(nibbles, power(kBias - 4 * output), minus_zeros_[output]);
    } else if constexpr (kInteger && kBits < 8) {
      constexpr uint32_t kHighMask = ((1U << kBits) - 16) * 0x01010101U;
      const uint32_t bytes = (words[0] >> 4 * output & 0x0f0f0f0fU) |
                             (words[1] >> (kBits - 4) * output << 4 & kHighMask);
      return ptx::fma_pairs<T>(ptx::permute(bytes, right ? 0x4341 : 0x4240), power(kBias),
                               minus_zeros_[output]);
    } else if constexpr (kInteger) {
      const uint32_t bytes = ptx::permute(words[output], right ? 0x4342 : 0x4140);
      return ptx::fma_pairs<T>(bytes, power(kBias), minus_zeros_[output]);
    } else if constexpr (kE2m1) {
      // The sign moves to the top, and the rest to the low bits of the exponent and the top of the
      // mantissa. In BF16 those two copies of a nibble do not overlap, so one product makes both.
      const uint32_t nibbles = words[0] >> 8 * right & 0x000f000fU << 4 * output;
      const uint32_t sign = nibbles << (12 - 4 * output);
      const uint32_t rest = nibbles << (kMantissaBits - 1 - 4 * output);
      const uint32_t tiny =
          kHalf ? (sign & 0x80008000U) | (rest & 0x0e000e00U) : (sign + rest) & 0x81c081c0U;
      return ptx::multiply_pairs<T>(tiny, power(kBias - 1));
    } else {
      // Sign-extended, then moved to the low bits of the exponent and the top of the mantissa.
      constexpr int kShift = kMantissaBits - 3;
      const uint32_t bytes = ptx::permute(words[output], right ? 0xb3a2 : 0x9180);
      const uint32_t tiny = bytes << kShift & (0x8000U | 0x7fU << kShift) * 0x10001U;
      return kHalf ? tiny : ptx::multiply_pairs<T>(tiny, power(kBias - 7));
    }
  }

  float2 scales_;
  uint32_t minus_zeros_[2];
};

// The levels of a type with subscales, with the zero point kZero.
template <class T, QuantType kType, uint32_t kZero>
struct SubscaledLevels {
  static constexpr int kHighBits = packed_bits(kType) - 4;  // of a code, and a lane's words of them

  // Which of those words has the bits of an MMA step.
  __device__ static constexpr int high_word(int step) { return 2 * step * kHighBits / 8; }

  __device__ __forceinline__ static ptx::Fragment of(uint32_t low_bits, uint32_t high_bits,
                                                     int step) {
    const uint32_t words[] = {low_bits, high_bits >> 2 * step * kHighBits % 8};
    return Dequantizer<T, kType>({kZero, kZero}).levels(words);
  }
};

// As PackedMatrix::dequantize(), for a stored type.
__device__ __forceinline__ float stored_weight(const PackedMatrix& matrix, int output, int input) {
  const auto bits = [](CodePlace place, int count) {
    return *place.word >> place.shift & ((1U << count) - 1);
  };
  uint32_t code = bits(matrix.code_of(output, input), 4);
  if (const int high_bits = matrix.layout.bits() - 4; high_bits > 0)
    code |= bits(matrix.high_bits_of(output, input), high_bits) << 4;
  float weight = 0;
  with_packed_type<kAllStored>(matrix.layout.type, [&]<QuantType kType>() {
    if constexpr (kType == QuantType::kMxfp4) {
      weight = weight_of(kType, code, GroupScale::of_e8m0(*matrix.e8m0_of(output, input)));
    } else if constexpr (traits_of(kType).subgroup > 0) {
      const auto [scale, minimum] =
          step_scale<kType>(*matrix.subscales_of(output, input),
                            *matrix.group_scale_of(output, input), input % kBlockColumns / 16);
      weight = level_of(kType, code, zero_code(kType)) * scale - minimum;
    }
  });
  return weight;
}

// The GroupScale words of a lane's pair of outputs in one half of a block, from that pair's word of
// MXFP4's scales. The smallest scale, 2⁻¹²⁷, reads as zero.
__device__ __forceinline__ uint2 widen_e8m0(uint32_t word, int half) {
  return {(word >> 16 * half & 0xffU) << 23, (word >> 16 * half & 0xff00U) << 15};
}

// A lane's word of a block's codes in shared memory.
__device__ __forceinline__ uint32_t load_code_word(uint32_t codes, int index) {
  return ptx::load_shared(codes + (index * 32 + lane_index()) * 4);
}

// One MMA step of a block whose codes are in shared memory, as weights rounded to T.
template <class T, QuantType kType>
__device__ __forceinline__ ptx::Fragment dequantize_step(uint32_t codes, uint2 scale_words,
                                                         int step) {
  using Unpack = Dequantizer<T, kType>;
  uint32_t words[Unpack::kStepWords];
#pragma unroll
  for (int i = 0; i < Unpack::kStepWords; ++i)
    words[i] = load_code_word(codes, step * Unpack::kStepWords + i);
  const Unpack unpack(scale_words);
  ptx::Fragment weights = unpack.levels(words);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float scale = (i % 2 == 0 ? unpack.scales().x : unpack.scales().y) * Unpack::kDivisor;
    weights.reg[i] = ptx::multiply_pairs<T>(weights.reg[i], pack_pair<T>(scale, scale));
  }
  return weights;
}

// The same with subscales. Levels count from the middle code, so that the rounded terms are small.
template <class T, QuantType kType>
__device__ __forceinline__ ptx::Fragment dequantize_step(uint32_t codes, const uint2* scale_words,
                                                         int step) {
  using Levels = SubscaledLevels<T, kType, middle_code(kType)>;
  const uint32_t high_bits =
      Levels::kHighBits > 0 ? load_code_word(codes, kBlockSteps + Levels::high_word(step)) : 0;
  ptx::Fragment weights = Levels::of(load_code_word(codes, step), high_bits, step);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto [scale, minimum] = SubscaleWords<kType>::scale(scale_words, i % 2, step);
    const float middle = (middle_code(kType) - zero_code(kType)) * scale - minimum;
    const auto [factor, offset] =
        ptx::broadcast_halves(pack_pair<T>(scale * Dequantizer<T, kType>::kDivisor, middle));
    weights.reg[i] = has_minima(kType) ? ptx::fma_pairs<T>(weights.reg[i], factor, offset)
                                       : ptx::multiply_pairs<T>(weights.reg[i], factor);
  }
  return weights;
}

// Either, where the scales are in shared memory too.
template <class T, QuantType kType>
__device__ __forceinline__ ptx::Fragment dequantize_step(const TileLayout& layout, uint32_t codes,
                                                         uint32_t scales, int step) {
  const uint32_t own = scales + lane_index() / 4 * 8;
  if constexpr (traits_of(kType).subgroup > 0) {
    uint2 words[SubscaleWords<kType>::kSets];
    SubscaleWords<kType>::load(words, own, own + layout.last_set());
    return dequantize_step<T, kType>(codes, words, step);
  } else if constexpr (kType == QuantType::kMxfp4) {
    const uint32_t word = ptx::load_shared(scales + lane_index() / 4 * 4);
    return dequantize_step<T, kType>(codes, widen_e8m0(word, step / 2), step);
  } else {
    const uint2 words = ptx::load_shared_pair(own + layout.set_offset(step * 16));
    return dequantize_step<T, kType>(codes, words, step);
  }
}

// A block of weights that cp.async copies to shared memory by itself: its codes, then their scales.
template <class T, QuantType kType>
struct SharedBlock {
  static constexpr bool kPlain = kType == QuantType::kNone;
  static constexpr int kCodeBytes = kBlockElements * packed_bits(kType) / 8;

  __device__ __forceinline__ static bool has_byte(const TileLayout& layout, int at) {
    return kPlain || at < kCodeBytes + layout.scale_bytes;
  }

  // Where in its tile a byte of the copy comes from.
  __device__ __forceinline__ static int source(const TileLayout& layout, int block, int at) {
    if (kPlain) return block * kBlockBytes + at;
    return at + (at < kCodeBytes ? layout.block_offset(block)
                                 : layout.scales_offset(block) - kCodeBytes);
  }

  // As ptx::load_b_fragment().
  __device__ __forceinline__ static ptx::Fragment load(const TileLayout& layout, uint32_t block,
                                                       int step) {
    if constexpr (kPlain) {
      return ptx::load_b_fragment(block, step);
    } else {
      const auto [reg] = dequantize_step<T, kType>(layout, block, block + kCodeBytes, step);
      return {reg[0], reg[2], reg[1], reg[3]};
    }
  }
};

}  // namespace warpfuse::cuda
