// Products of integer codes and inputs that are rounded to 16-bit levels, a pair in each step.
//
// Each run of a row has its own scale, so the rounding is far below that of the weights. Scales and
// zero points stay out of the inner loop:
//
//   Σ level × (code - zero) = Σ level × code - zero × Σ level
#pragma once

#include "cpu/simd/float_method.h"

namespace warpfuse::cpu {
namespace {

struct alignas(64) PairSpan {
  struct Run {
    float scale;
    float sum;  // of the levels
  };

  int16_t levels[kTileRows][kSpan];
  Run runs[kSpan / kSmallestGroup][kTileRows];  // by their first input
};

inline float scale_of_run(const float* x, int count) {
  constexpr float kSmallestScale = 0x1p-100F;
  Ints largest{};
  for (int index = 0; index < count; index += kLanes) {
    largest = larger(largest, magnitude_bits(load_some(x + index, count - index)));
  }
  return larger(kSmallestScale, std::bit_cast<float>(maximum_of(largest)) * (1.0F / INT16_MAX));
}

inline Ints levels_of(RowQuantizer quantizer, Floats scaled) {
  const float top = quantizer.top_integer_level();
  return round_to_ints(smaller(larger(scaled, splat(-top - 1)), splat(top)));
}

// The levels of a quantised prompt fit in 16 bits as they are.
inline void prepare_pairs(const Product& product, const float* x, PairSpan* spans, int row) {
  const int size = product.matrix.columns;
  const int length = run_length(product.matrix.format);
  const RowQuantizer quantizer = product.quantizer;
  const bool by_row = quantizer.type != QuantType::kNone;
  const float row_scale = by_row ? scale_of_row(quantizer, x, size) : 0;
  for (int start = 0; start < size; start += length) {
    const int count = std::min(length, size - start);
    const float scale = by_row ? row_scale : scale_of_run(x + start, count);
    const float inverse = 1 / scale;
    PairSpan& span = spans[start / kSpan];
    Words sums{};
    for (int index = 0; index < round_up(count, kPlainBlockColumns); index += kLanes) {
      const Floats scaled = load_some(x + start + index, count - index) * inverse;
      const Ints levels = by_row ? levels_of(quantizer, scaled) : round_to_ints(scaled);
      store_bits(__builtin_convertvector(levels, Shorts), &span.levels[row][start % kSpan + index]);
      sums += Words(levels);
    }
    span.runs[start % kSpan / kSmallestGroup][row] = {
        scale, static_cast<float>(static_cast<int32_t>(sum_of(sums)))};
  }
}

template <QuantType kType>
struct PairMethod {
  using Span = PairSpan;
  static constexpr auto prepare = prepare_pairs;

  template <int kRows>
  static void add_panel(const PanelWork<Span> work, Totals& totals) {
    using Sums = Tile<Ints, kRows>;
    const int length = run_length(work.panel.format);
    for (int column = 0; column < work.panel.columns; column += length) {
      const Span& span = work.spans[column / kSpan];
      const int first = column % kSpan;
      const Range inputs{first, first + std::min(length, work.panel.columns - column)};
      const GroupScale* scales = work.panel.template scales_at<kType>(column);
      const uint32_t* words = work.panel.template block_at<kType, uint32_t>(column);
      prefetch_after(scales);

      for (int output = 0; output < kPanelRows; output += Sums::kOutputs) {
        Sums tile{};
        add_words(tile, span, inputs, words + output);
        for_each_sum<Sums>([&](int row, int vector) {
          const Scales group(scales + output + vector * kLanes);
          const auto [scale, sum] = span.runs[first / kSmallestGroup][row];
          const Floats levels =
              fused(-group.zero(kType), splat(sum), to_floats(tile.sums[row][vector]));
          float* total = &totals.rows[row][output + vector * kLanes];
          store(fused(levels * group.scale(), splat(scale), load(total)), total);
        });
      }
    }
  }

 private:
  static constexpr int kBits = bits_of(kType);
  static constexpr uint16_t kMask = (1 << kBits) - 1;

  template <class Sums>
  [[gnu::always_inline]] static void add_words(Sums& tile, const Span& span, Range inputs,
                                               const uint32_t* words) {
    using Halves = Vector<uint16_t, 2 * kLanes>;
    for (ptrdiff_t input = inputs.begin; input < inputs.end; words += kPanelRows) {
      prefetch_after(words);
      WARPFUSE_UNROLL
      for (int shift = 0; shift < 16; shift += kBits, input += 2) {
        Ints pairs[Sums::kVectors];
        WARPFUSE_UNROLL
        for (int vector = 0; vector < Sums::kVectors; ++vector) {
          const Halves shifted = load_as<Halves>(words + vector * kLanes) >> shift;
          pairs[vector] = Ints(shift + kBits == 16 ? shifted : shifted & kMask);
        }
        for_each_sum<Sums>([&](int row, int vector) {
          Ints& sum = tile.sums[row][vector];
          sum = dot_pairs(sum, pairs[vector], &span.levels[row][input]);
        });
      }
    }
  }
};

}  // namespace
}  // namespace warpfuse::cpu
