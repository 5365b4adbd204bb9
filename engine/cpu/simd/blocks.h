// Reads the formats whose scales are not plain GroupScales: those with subscales, and MXFP4. In
// all,
//
//   weight = (code - zero) × subscale × scale - minimum × the minimums' scale
//
// where a block has one subscale and one minimum, and a run one of each scale.
#pragma once

#include "cpu/simd/method.h"

namespace warpfuse::cpu {
namespace {

// E2M1 codes are replaced by twice their level, plus this.
constexpr int kE2m1Zero = 12;
constexpr uint8_t kE2m1Codes[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

constexpr bool has_minimums(QuantType type) { return traits_of(type).scales == ScaleKind::kAffine; }

constexpr int zero_of(QuantType type) {
  if (traits_of(type).kind == CodeKind::kE2m1) return kE2m1Zero;
  return has_minimums(type) ? 0 : 1 << (bits_of(type) - 1);
}

// A run of a panel. Each function gives a vector's outputs from `output` on.
template <QuantType kType>
class BlockRun {
 public:
  BlockRun(const PackedMatrix& panel, int column)
      : scales_(panel.scales_at<kType, uint8_t>(column)),
        blocks_(panel.block_at<kType, uint8_t>(column)) {}

  // 2⁻¹²⁷ reads as zero, since some cores take long over subnormal numbers.
  Floats scale(int output) const {
    if constexpr (kScales == ScaleKind::kPowerOfTwo) {
      return Floats(load_ints(scales_ + output) << 23);
    } else if constexpr (kScales == ScaleKind::kAffine) {
      return load(reinterpret_cast<const Half*>(scales_) + output);
    } else if constexpr (kScales == ScaleKind::kE4m3) {
      return load(reinterpret_cast<const float*>(scales_) + output);
    } else {
      return Scales(reinterpret_cast<const GroupScale*>(scales_) + output).scale();
    }
  }

  Floats subscale(int block, int output) const {
    const uint8_t* bytes = start_of(block) + output;
    if constexpr (kScales == ScaleKind::kPowerOfTwo) {
      return splat(0.5F);
    } else if constexpr (kScales == ScaleKind::kAffine) {
      return to_floats(load_ints(bytes));
    } else if constexpr (kScales == ScaleKind::kE4m3) {
      return load(reinterpret_cast<const E4m3*>(bytes)) * 0.5F;
    } else {
      return to_floats(load_ints(reinterpret_cast<const int8_t*>(bytes)));
    }
  }

  // Only if the type has minimums.
  Floats scale_of_minimums(int output) const { return scale(kPanelRows + output); }
  Floats minimum(int block, int output) const { return subscale(block, kPanelRows + output); }

  // Calls visit(column, codes) for each even column of a block, where codes(output) gives that
  // column's and the next one's as 16-bit numbers.
  template <class Visitor>
  [[gnu::always_inline]] void for_each_pair(int block, const Visitor& visit) const {
    // After these columns, a code starts a word again.
    constexpr int kPeriod = 2 * kHalfWordBits >> std::countr_zero(unsigned{kBits});
    prefetch_after(start_of(block));
    const auto* words = reinterpret_cast<const uint32_t*>(start_of(block) + subscale_bytes(kType));
    for (int first = 0; first < block_columns(kType); first += kPeriod) {
      WARPFUSE_UNROLL
      for (int column = 0; column < kPeriod; column += 2) {
        const BitPlace place = place_of(kType, column);
        const uint32_t* word = words + ptrdiff_t{place.word} * kPanelRows;
        if (place.shift < kBits) prefetch_after(word);
        visit(first + column, [&](int output) { return pair_at(word + output, place.shift); });
      }
      words += ptrdiff_t{place_of(kType, kPeriod).word} * kPanelRows;
    }
  }

 private:
  using Halves = Vector<uint16_t, 2 * kLanes>;

  static constexpr ScaleKind kScales = traits_of(kType).scales;
  static constexpr int kBits = bits_of(kType);
  static constexpr uint16_t kMask = (1 << kBits) - 1;

  const uint8_t* start_of(int block) const {
    return blocks_ + block * (block_columns(kType) * column_bytes(kType));
  }

  [[gnu::always_inline]] static Ints pair_at(const uint32_t* words, int shift) {
    const auto halves = load_as<Halves>(words);
    if constexpr (traits_of(kType).kind == CodeKind::kE2m1) {  // two pairs share each look-up
      const auto bytes = Halves(look_up(kE2m1Codes, Ints(halves >> shift % 8 & 0x0f0f)));
      return Ints(shift < 8 ? bytes & 0xff : bytes >> 8);
    }
    const int room = kHalfWordBits - shift;
    if (room == kBits) return Ints(halves >> shift);
    if (room > kBits) return Ints(halves >> shift & kMask);
    return Ints((halves >> shift | load_as<Halves>(words + kPanelRows) << room) & kMask);
  }

  const uint8_t* scales_;
  const uint8_t* blocks_;
};

constexpr bool has_blocks(QuantType type) { return traits_of(type).scales != ScaleKind::kGroup; }

// Calls visit.operator()<kType>() for a type that has_blocks().
template <class Visitor>
inline void with_block_type(QuantType type, const Visitor& visit) {
  with_quant_type(type, [&]<QuantType kType>() {
    if constexpr (has_blocks(kType)) visit.template operator()<kType>();
  });
}

// Of the run that starts at `column`.
inline int run_columns(const PackedMatrix& matrix, int column) {
  return std::min(run_length(matrix.format), matrix.columns - column);
}

}  // namespace
}  // namespace warpfuse::cpu
