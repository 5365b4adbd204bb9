// From codes to an MMA's operand, in registers.
//
// A byte in the low bits of a 16-bit float is a subnormal number that is proportional to it, in
// BF16 too. One FMA scales that into the normal range and subtracts the zero, exactly.
#pragma once

#include "cuda/packed_matrix.h"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/stages/element.cuh"

namespace warpfuse::cuda {

// Made from the GroupScale words of a lane's pair of outputs.
template <class T, Codes kCodes>
class Unpacker {
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  static constexpr int kMantissaBits = kHalf ? 10 : 7;
  static constexpr int kBias = kHalf ? 15 : 127;

 public:
  static constexpr int kStepWords = bits_of(kCodes) / 4;

  // The operand holds levels divided by this power of two.
  static constexpr float kDivisor =
      kCodes != Codes::kFp8 ? 1 << (kMantissaBits - 1) : (kHalf ? 256 : 1);

  __device__ __forceinline__ explicit Unpacker(uint2 groups)
      : scales_{GroupScale{groups.x}.scale(), GroupScale{groups.y}.scale()},
        minus_zeros_{minus_zero(groups.x), minus_zero(groups.y)} {}

  __device__ __forceinline__ float2 scales() const { return scales_; }

  // `words` are the lane's for one step of 16 inputs.
  __device__ __forceinline__ ptx::Fragment levels(const uint32_t* words) const {
    ptx::Fragment fragment;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      fragment.quarter[quarter] = level_pair(words, quarter % 2, quarter / 2);
    }
    return fragment;
  }

 private:
  // 2 to the exponent, twice.
  __device__ static constexpr uint32_t power(int exponent) {
    return ((exponent + kBias) << kMantissaBits) * 0x10001U;
  }
  __device__ static constexpr uint32_t negated(uint32_t pair) { return pair ^ 0x80008000U; }

  __device__ __forceinline__ static uint32_t minus_zero(uint32_t group) {
    constexpr int kExponent = kCodes == Codes::kInt4 ? kBias - 4 : kBias;
    return ptx::multiply_pairs<T>(ptx::permute(group, 0x4040), negated(power(kExponent)));
  }

  __device__ __forceinline__ uint32_t level_pair(const uint32_t* words, int output,
                                                 int right) const {
    if constexpr (kCodes == Codes::kInt4) {
      const uint32_t nibbles = words[0] >> 8 * right & 0x000f000fU << 4 * output;
      return ptx::fma_pairs<T>(nibbles, power(kBias - 4 * output), minus_zeros_[output]);
    } else if constexpr (kCodes == Codes::kInt8) {
      const uint32_t bytes = ptx::permute(words[output], right ? 0x4342 : 0x4140);
      return ptx::fma_pairs<T>(bytes, power(kBias), minus_zeros_[output]);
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

// One step of a block whose codes and scales are in shared memory, as weights rounded to T.
template <class T, Codes kCodes>
__device__ __forceinline__ ptx::Fragment dequantize_step(const TileLayout& layout, uint32_t codes,
                                                         uint32_t scales, int step) {
  using Unpack = Unpacker<T, kCodes>;
  uint32_t words[Unpack::kStepWords];
#pragma unroll
  for (int i = 0; i < Unpack::kStepWords; ++i) {
    words[i] = ptx::load_shared(codes + ((step * Unpack::kStepWords + i) * 32 + lane_index()) * 4);
  }
  const Unpack unpack(
      ptx::load_shared_pair(scales + layout.set_offset(step * 16) + lane_index() / 4 * 8));
  ptx::Fragment weights = unpack.levels(words);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const float scale =
        (quarter % 2 == 0 ? unpack.scales().x : unpack.scales().y) * Unpack::kDivisor;
    weights.quarter[quarter] =
        ptx::multiply_pairs<T>(weights.quarter[quarter], pack_pair<T>(scale, scale));
  }
  return weights;
}

#pragma nv_exec_check_disable
template <class Visitor>
WARPFUSE_HOST_DEVICE void with_codes(Codes codes, Visitor visit) {
  if (codes == Codes::kInt8) return visit.template operator()<Codes::kInt8>();
  if (codes == Codes::kFp8) return visit.template operator()<Codes::kFp8>();
  if (codes == Codes::kInt4) return visit.template operator()<Codes::kInt4>();
  visit.template operator()<Codes::kNone>();
}

}  // namespace warpfuse::cuda
