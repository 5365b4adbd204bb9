// Products of the formats of simd/blocks.h. Inputs are rounded as in simd/pair_method.h, and each
// block's sum of integers is then scaled in FP32.
#pragma once

#include "cpu/simd/blocks.h"
#include "cpu/simd/pair_method.h"

namespace warpfuse::cpu {
namespace {

constexpr int kSmallestBlock = 16;
constexpr int kMaxSpanBlocks = kSpan / kSmallestBlock;

struct alignas(64) BlockSpan {
  int16_t levels[kTileRows][kSpan];
  // By block.
  float scales[kMaxSpanBlocks][kTileRows];    // of the run that it starts
  float sums[kMaxSpanBlocks][kTileRows];      // of its levels
  int32_t starts[kMaxSpanBlocks][kTileRows];  // -zero × that
};

inline void prepare_blocks(const Product& product, const float* x, BlockSpan* spans, int row) {
  const PackedMatrix& matrix = product.matrix;
  const int columns = block_columns(matrix.format.type);
  const int zero = zero_of(matrix.format.type);
  for (int start = 0; start < matrix.columns; start += run_length(matrix.format)) {
    BlockSpan& span = spans[start / kSpan];
    const int end = start + run_columns(matrix, start);
    const float scale = scale_of_run(x + start, end - start);
    const float inverse = 1 / scale;
    span.scales[start % kSpan / columns][row] = scale;
    for (int first = start, block = start % kSpan / columns; first < end;
         first += columns, ++block) {
      Words sums{};
      for (int input = first; input < first + columns; input += kLanes) {
        const Ints levels = round_to_ints(load_some(x + input, end - input) * inverse);
        store_bits(__builtin_convertvector(levels, Shorts), &span.levels[row][input % kSpan]);
        sums += Words(levels);
      }
      const uint32_t sum = sum_of(sums);
      span.sums[block][row] = static_cast<float>(static_cast<int32_t>(sum));
      span.starts[block][row] = static_cast<int32_t>(sum * -zero);
    }
  }
}

// One run's product with some rows of a tile and some outputs of a panel.
template <QuantType kType, int kRows>
struct RunProduct {
  using Sums = Tile<Floats, kRows>;
  static constexpr int kColumns = block_columns(kType);

  BlockRun<kType> run;
  const BlockSpan& span;
  Range blocks;  // within the span
  int first_row;
  int first_output;

  [[gnu::always_inline]] void add_to(Totals& totals) const {
    Sums scaled{};
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const Tile<Ints, kRows> tile = multiply(block);
      for_each_sum<Sums>([&](int row, int vector) {
        const Floats subscale = run.subscale(block - blocks.begin, output_of(vector));
        Floats& sum = scaled.sums[row][vector];
        sum = fused(to_floats(tile.sums[row][vector]), subscale, sum);
      });
    }
    add_scaled(scaled, [&](int output) { return run.scale(output); }, totals);
    if constexpr (has_minimums(kType)) {
      Sums minimums{};
      for (int block = blocks.begin; block < blocks.end; ++block) {
        for_each_sum<Sums>([&](int row, int vector) {
          const Floats minimum = run.minimum(block - blocks.begin, output_of(vector));
          Floats& sum = minimums.sums[row][vector];
          sum = fused(-minimum, splat(span.sums[block][first_row + row]), sum);
        });
      }
      add_scaled(minimums, [&](int output) { return run.scale_of_minimums(output); }, totals);
    }
  }

 private:
  int output_of(int vector) const { return first_output + vector * kLanes; }

  // Σ level × (code - zero)
  [[gnu::always_inline]] Tile<Ints, kRows> multiply(ptrdiff_t block) const {
    Tile<Ints, kRows> tile;
    for_each_sum<Sums>([&](int row, int vector) {
      tile.sums[row][vector] =
          Ints{} + (zero_of(kType) == 0 ? 0 : span.starts[block][first_row + row]);
    });
    run.for_each_pair(block - blocks.begin, [&](ptrdiff_t column, const auto& codes) {
      Ints pairs[Sums::kVectors];
      WARPFUSE_UNROLL
      for (int vector = 0; vector < Sums::kVectors; ++vector) {
        pairs[vector] = codes(output_of(vector));
      }
      for_each_sum<Sums>([&](ptrdiff_t row, int vector) {
        Ints& sum = tile.sums[row][vector];
        sum =
            dot_pairs(sum, pairs[vector], &span.levels[first_row + row][block * kColumns + column]);
      });
    });
    return tile;
  }

  template <class ScaleOf>
  [[gnu::always_inline]] void add_scaled(const Sums& sums, const ScaleOf& scale_of,
                                         Totals& totals) const {
    for_each_sum<Sums>([&](int row, int vector) {
      const Floats levels = sums.sums[row][vector] * scale_of(output_of(vector));
      float* total = &totals.rows[first_row + row][output_of(vector)];
      store(fused(levels, splat(span.scales[blocks.begin][first_row + row]), load(total)), total);
    });
  }
};

struct BlockMethod {
  using Span = BlockSpan;
  static constexpr auto prepare = prepare_blocks;

  // Each type is compiled for only one row and a whole tile, to keep the build short.
  template <int kRows>
  static void add_panel(const PanelWork<Span> work, Totals& totals) {
    with_block_type(work.panel.format.type, [&]<QuantType kType>() {
      if (work.rows > kTileRows / 2) {
        for (int row = kRows; row < kTileRows; ++row) std::ranges::fill(totals.rows[row], 0);
        return add_rows<kType, kTileRows>(work, 0, totals);
      }
      for (int row = 0; row < work.rows; ++row) add_rows<kType, 1>(work, row, totals);
    });
  }

 private:
  template <QuantType kType, int kRows>
  [[gnu::noinline, gnu::flatten]] static void add_rows(const PanelWork<Span> work, int first_row,
                                                       Totals& totals) {
    constexpr int kColumns = block_columns(kType);
    const int length = run_length(work.panel.format);
    for (int column = 0; column < work.panel.columns; column += length) {
      const BlockRun<kType> run(work.panel, column);
      const int first = column % kSpan / kColumns;
      const Range blocks{first, first + ceil_div(run_columns(work.panel, column), kColumns)};
      for (int output = 0; output < kPanelRows; output += Tile<Floats, kRows>::kOutputs) {
        RunProduct<kType, kRows>{run, work.spans[column / kSpan], blocks, first_row, output}.add_to(
            totals);
      }
    }
  }
};

// For a FloatMethod: the weights of a run, exactly.
class DequantizedWeights {
 public:
  [[gnu::noinline]] DequantizedWeights(const PackedMatrix& panel, Place at) : first_(at.output) {
    with_block_type(panel.format.type, [&]<QuantType kType>() {
      const BlockRun<kType> run(panel, at.column);
      const int blocks = ceil_div(run_columns(panel, at.column), block_columns(kType));
      for (int block = 0; block < blocks; ++block) {
        for (int output = first_; output < kPanelRows; output += kLanes) fill(run, block, output);
      }
    });
  }

  void prefetch(int /*input*/) const {}
  Floats read(int input, int output) const { return load(weights_[input] + first_ + output); }
  Floats add(Floats sums, Floats totals, int /*output*/) const { return sums + totals; }

 private:
  template <QuantType kType>
  void fill(const BlockRun<kType>& run, int block, int output) {
    const Floats scale = run.scale(output) * run.subscale(block, output);
    const Floats minimum =
        has_minimums(kType) ? run.scale_of_minimums(output) * run.minimum(block, output) : Floats{};
    run.for_each_pair(block, [&](int column, const auto& codes) {
      const Ints pair = codes(output);
      auto* weights = &weights_[block * block_columns(kType) + column];
      store(to_floats((pair & 0xffff) - zero_of(kType)) * scale - minimum, weights[0] + output);
      store(to_floats((pair >> 16) - zero_of(kType)) * scale - minimum, weights[1] + output);
    });
  }

  alignas(64) float weights_[kSpan][kPanelRows];
  int first_;
};

}  // namespace
}  // namespace warpfuse::cpu
