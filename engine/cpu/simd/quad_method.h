// Products of per-channel INT8 codes and the INT8 levels of a prompt, four in each step.
//
// An outlier's level is two signed bytes. The high ones are multiplied first, only where a row of
// the tile has any, and the sums are shifted before the low ones join them. Sums of integers are
// exact, so a row does not depend on its neighbours.
#pragma once

#include "cpu/simd/pair_method.h"

namespace warpfuse::cpu {
namespace {

constexpr int kQuad = 4;

// Beyond this, a whole row's sum could overflow.
constexpr int kMaxQuadColumns = 1 << 16;

// Bytes lie in the order of the codes in a word.
struct alignas(64) QuadSpan {
  uint32_t low[kTileRows][kSpan / kQuad];
  uint32_t high[kTileRows][kSpan / kQuad];
  uint32_t outliers[kTileRows];  // a bit for each word of `high` that is not zero

  // Of the whole row, in its first span.
  float scale[kTileRows];
  uint32_t sum[kTileRows];  // of the levels
};

inline void store_words(const int8_t (&bytes)[kSpan], uint32_t* words) {
  for (int index = 0; index < kSpan; index += sizeof(Words)) {
    const auto plain = load_as<Words>(bytes + index);
    const Words middle = (plain ^ plain >> 8) & 0xff00;  // the two middle bytes change places
    store_bits(plain ^ middle ^ middle << 8, words + index / kQuad);
  }
}

inline void prepare_quads(const Product& product, const float* x, QuadSpan* spans, int row) {
  using Bytes = Vector<int8_t, kLanes>;
  const int size = product.matrix.columns;
  const float scale = scale_of_row(product.quantizer, x, size);
  const float inverse = 1 / scale;
  Ints sums{};
  for (int start = 0; start < size; start += kSpan) {
    int8_t low[kSpan];
    int8_t high[kSpan];
    Ints seen{};
    for (int index = 0; index < kSpan; index += kLanes) {
      const Floats values = load_some(x + start + index, size - start - index);
      const Ints levels = levels_of(product.quantizer, values * inverse);
      const Ints upper = (levels + 128) >> 8;
      store_bits(__builtin_convertvector(levels, Bytes), low + index);
      store_bits(__builtin_convertvector(upper, Bytes), high + index);
      sums += levels;
      seen |= upper;
    }
    QuadSpan& span = spans[start / kSpan];
    store_words(low, span.low[row]);
    store_words(high, span.high[row]);
    uint32_t outliers = 0;
    if (any(seen)) {
      for (int word = 0; word < kSpan / kQuad; ++word) {
        outliers |= uint32_t{span.high[row][word] != 0} << word;
      }
    }
    span.outliers[row] = outliers;
  }
  spans->scale[row] = scale;
  spans->sum[row] = sum_of(Words(sums));
}

template <class Instruction>
struct QuadMethod {
  using Span = QuadSpan;
  static constexpr auto prepare = prepare_quads;

  template <int kRows>
  static void add_panel(const PanelWork<Span> work, Totals& totals) {
    using Sums = Tile<Ints, kRows>;
    const PackedMatrix& panel = work.panel;
    for (int output = 0; output < kPanelRows; output += Sums::kOutputs) {
      Sums tile{};
      for (int start = 0; start < panel.columns; start += kSpan) {
        const Span& span = work.spans[start / kSpan];
        uint32_t outliers = 0;
        for (int row = 0; row < work.rows; ++row) outliers |= span.outliers[row];
        for (; outliers != 0; outliers &= outliers - 1) {
          add_word(tile, span.high, std::countr_zero(outliers),
                   panel.block_at<kType, uint32_t>(start) + output);
        }
      }
      for_each_sum<Sums>([&](int row, int vector) { tile.sums[row][vector] <<= 8; });

      for (int start = 0; start < panel.columns; start += kSpan) {
        const uint32_t* words = panel.block_at<kType, uint32_t>(start) + output;
        const int count = ceil_div(std::min(kSpan, panel.columns - start), kQuad);
        for (ptrdiff_t word = 0; word < count; ++word) {
          prefetch_after(words + word * kPanelRows);
          add_word(tile, work.spans[start / kSpan].low, word, words);
        }
      }

      const GroupScale* scales = panel.scales_at<kType>(0) + output;
      for_each_sum<Sums>([&](int row, int vector) {
        const uint32_t excess = work.spans->sum[row] * (kMiddleCode - Instruction::kOffset);
        const Floats levels = to_floats(Ints(Words(tile.sums[row][vector]) - excess));
        const Floats scale = Scales(scales + vector * kLanes).scale() * work.spans->scale[row];
        float* total = &totals.rows[row][output + vector * kLanes];
        store(fused(levels, scale, load(total)), total);
      });
    }
  }

 private:
  static constexpr QuantType kType = QuantType::kInt8;

  template <class Sums>
  [[gnu::always_inline]] static void add_word(Sums& tile, const uint32_t (*x)[kSpan / kQuad],
                                              ptrdiff_t word, const uint32_t* words) {
    for_each_sum<Sums>([&](int row, int vector) {
      const auto codes = load_as<Ints>(words + word * kPanelRows + vector * kLanes);
      tile.sums[row][vector] = Instruction::dot(tile.sums[row][vector], codes, &x[row][word]);
    });
  }
};

}  // namespace
}  // namespace warpfuse::cpu
