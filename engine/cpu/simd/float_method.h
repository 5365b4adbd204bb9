// Products in FP32: for floating-point weights, FP8, and integer codes with exact inputs.
#pragma once

#include "cpu/simd/method.h"

namespace warpfuse::cpu {
namespace {

// Where a run of inputs meets some outputs of a panel.
struct Place {
  int output;
  int column;
};

// Each kind of weights also says what the sums of a run are to be multiplied by.

template <class Element>
struct FloatWeights : PlainWeights<Element> {
  FloatWeights(const PackedMatrix& panel, Place at)
      : PlainWeights<Element>{panel.address<Element>(at.output, at.column)} {}

  Floats add(Floats sums, Floats totals, int /*output*/) const { return sums + totals; }
};

struct Fp8Weights {
  Fp8Weights(const PackedMatrix& panel, Place at)
      : scales(panel.scales_at<QuantType::kFp8>(at.column) + at.output),
        first(panel.block_at<QuantType::kFp8, int8_t>(at.column) + at.output) {
    prefetch_after(scales);
  }

  void prefetch(ptrdiff_t input) const { prefetch_after(first + input * kPanelRows); }

  // With a zero above its exponent, an E4M3 code is an FP16 number 2⁸ times too small.
  Floats read(ptrdiff_t input, int output) const {
    return from_halves(from_bytes(first + input * kPanelRows + output) << 7 & ~0x4000);
  }

  Floats add(Floats sums, Floats totals, int output) const {
    return fused(sums, Scales(scales + output).scale() * 0x1p8F, totals);
  }

  const GroupScale* scales;
  const int8_t* first;
};

template <QuantType kType>
struct IntegerWeights {
  IntegerWeights(const PackedMatrix& panel, Place at)
      : scales(panel.scales_at<kType>(at.column) + at.output),
        first(panel.block_at<kType, uint32_t>(at.column) + at.output) {}

  void prefetch(int input) const { prefetch_after(words_of(input)); }

  Floats read(int input, int output) const {
    const int shift = place_of(kType, input).shift + input % 2 * kHalfWordBits;
    const Ints code =
        load_as<Ints>(words_of(input) + output) >> shift & ((1 << bits_of(kType)) - 1);
    return to_floats(code) - Scales(scales + output).zero(kType);
  }

  Floats add(Floats sums, Floats totals, int output) const {
    return fused(sums, Scales(scales + output).scale(), totals);
  }

  const uint32_t* words_of(int input) const {
    return first + ptrdiff_t{place_of(kType, input).word} * kPanelRows;
  }

  const GroupScale* scales;
  const uint32_t* first;
};

struct FloatSpan {
  float x[kTileRows][kSpan];
};

// Of a whole row, by its largest and its mean magnitude.
inline float scale_of_row(RowQuantizer quantizer, const float* x, int size) {
  Ints largest{};
  Floats sums{};
  for (int index = 0; index < size; index += kLanes) {
    const Ints magnitudes = magnitude_bits(load_some(x + index, size - index));
    largest = larger(largest, magnitudes);
    sums += Floats(magnitudes);
  }
  return quantizer.scale(std::bit_cast<float>(maximum_of(largest)),
                         sum_of(sums) / static_cast<float>(size));
}

inline void prepare_floats(const Product& product, const float* x, FloatSpan* span, int row) {
  const RowQuantizer quantizer = product.quantizer;
  const int size = product.matrix.columns;
  const bool rounds = quantizer.type != QuantType::kNone;
  const float scale = rounds ? scale_of_row(quantizer, x, size) : 1;
  const float inverse = 1 / scale;
  for (int start = 0; start < size; start += kSpan, ++span) {
    const int count = std::min(kSpan, size - start);
    float* inputs = span->x[row];
    for (int index = 0; index < count; index += kLanes) {
      store(load_some(x + start + index, count - index), inputs + index);
    }
    if (!rounds) continue;
    for (int index = 0; index < count; ++index) {
      inputs[index] = quantizer.level(inputs[index] * inverse) * scale;
    }
  }
}

template <class Weights>
struct FloatMethod {
  using Span = FloatSpan;
  static constexpr auto prepare = prepare_floats;

  template <int kRows>
  static void add_panel(const PanelWork<Span> work, Totals& totals) {
    using Sums = Tile<Floats, kRows>;
    const int length = run_length(work.panel.format);
    for (int column = 0; column < work.panel.columns; column += length) {
      const auto* x = reinterpret_cast<const float (*)[kSpan]>(
          &work.spans[column / kSpan].x[0][column % kSpan]);
      const int count = std::min(length, work.panel.columns - column);
      for (int output = 0; output < kPanelRows; output += Sums::kOutputs) {
        const Weights weights(work.panel, {output, column});
        Sums tile{};
        add_products(tile, x, {0, count}, weights);
        for_each_sum<Sums>([&](int row, int vector) {
          float* total = &totals.rows[row][output + vector * kLanes];
          store(weights.add(tile.sums[row][vector], load(total), vector * kLanes), total);
        });
      }
    }
  }
};

}  // namespace
}  // namespace warpfuse::cpu
