// Products of the formats of simd/blocks.h. Inputs are rounded as in simd/pair_method.h, and each
// block's sum of integers is then scaled in FP32.
#pragma once

#include "cpu/simd/blocks.h"
#include "cpu/simd/pair_method.h"

namespace warpfuse::cpu {
namespace {

struct alignas(64) BlockSpan {
  int16_t levels[kTileRows][kSpan];
  float scales[kSpan / kSmallestGroup][kTileRows];  // of the runs, by their first input
  // Of the blocks.
  float sums[kMaxRunBlocks][kTileRows];      // of the levels
  int32_t starts[kMaxRunBlocks][kTileRows];  // -zero × that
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
    span.scales[start % kSpan / kSmallestGroup][row] = scale;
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

struct BlockMethod {
  using Span = BlockSpan;
  static constexpr auto prepare = prepare_blocks;

  // Only one row is compiled for each type. Both ways do the same arithmetic.
  template <int kRows>
  static void add_panel(const PanelWork<Span> work, Totals& totals) {
    if constexpr (kRows > 1) {
      add_runs<kRows, UnpackedRun>(work, totals);
    } else {
      with_quant_type(work.panel.format.type, [&]<QuantType kType>() {
        if constexpr (kHasBlocks<kType>) add_runs<1, PackedRun<kType>>(work, totals);
      });
    }
  }

 private:
  template <int kRows, class Run>
  [[gnu::noinline]] static void add_runs(const PanelWork<Span> work, Totals& totals) {
    using Sums = Tile<Floats, kRows>;
    for (int column = 0; column < work.panel.columns; column += run_length(work.panel.format)) {
      const Run run(work.panel, column);
      const Span& span = work.spans[column / kSpan];
      const int columns = block_columns(run.type);
      const int first = column % kSpan / columns;
      const int blocks = ceil_div(run_columns(work.panel, column), columns);

      for (int output = 0; output < kPanelRows; output += Sums::kOutputs) {
        const auto add_to_totals = [&](const Sums& sums, const auto& scale_of) {
          for_each_sum<Sums>([&](int row, int vector) {
            const Floats levels = sums.sums[row][vector] * scale_of(output + vector * kLanes);
            const float scale = span.scales[column % kSpan / kSmallestGroup][row];
            float* total = &totals.rows[row][output + vector * kLanes];
            store(fused(levels, splat(scale), load(total)), total);
          });
        };

        Sums scaled{};
        for (int block = 0; block < blocks; ++block) {
          Tile<Ints, kRows> tile;
          for_each_sum<Sums>([&](int row, int vector) {
            tile.sums[row][vector] = Ints{} + span.starts[first + block][row];
          });
          run.for_each_pair(block, [&](int input, const auto& codes) {
            Ints pairs[Sums::kVectors];
            WARPFUSE_UNROLL
            for (int vector = 0; vector < Sums::kVectors; ++vector) {
              pairs[vector] = codes(output + vector * kLanes);
            }
            for_each_sum<Sums>([&](int row, int vector) {
              Ints& sum = tile.sums[row][vector];
              sum = dot_pairs(sum, pairs[vector],
                              &span.levels[row][(first + block) * columns] + input);
            });
          });
          for_each_sum<Sums>([&](int row, int vector) {
            Floats& sum = scaled.sums[row][vector];
            sum = fused(to_floats(tile.sums[row][vector]),
                        run.subscale(block, output + vector * kLanes), sum);
          });
        }
        add_to_totals(scaled, [&](int at) { return run.scale(at); });
        if (!has_minimums(run.type)) continue;

        Sums minimums{};
        for (int block = 0; block < blocks; ++block) {
          for_each_sum<Sums>([&](int row, int vector) {
            Floats& sum = minimums.sums[row][vector];
            sum = fused(-run.minimum(block, output + vector * kLanes),
                        splat(span.sums[first + block][row]), sum);
          });
        }
        add_to_totals(minimums, [&](int at) { return run.scale_of_minimums(at); });
      }
    }
  }
};

// For a FloatMethod: the weights of a run, exactly.
class DequantizedWeights {
 public:
  [[gnu::noinline]] DequantizedWeights(const PackedMatrix& panel, Place at) {
    const UnpackedRun run(panel, at.column);
    const int columns = block_columns(run.type);
    const int zero = zero_of(run.type);
    for (int block = 0; block * columns < run_columns(panel, at.column); ++block) {
      for (int output = at.output; output < kPanelRows; output += kLanes) {
        const Floats scale = run.scale(output) * run.subscale(block, output);
        const Floats minimum = has_minimums(run.type)
                                   ? run.scale_of_minimums(output) * run.minimum(block, output)
                                   : Floats{};
        auto* weights = &weights_[block * columns];
        run.for_each_pair(block, [&](int column, const auto& codes) {
          const Ints pair = codes(output);
          store(to_floats((pair & 0xffff) - zero) * scale - minimum,
                weights[column] + output - at.output);
          store(to_floats((pair >> 16) - zero) * scale - minimum,
                weights[column + 1] + output - at.output);
        });
      }
    }
  }

  void prefetch(int /*input*/) const {}
  Floats read(int input, int output) const { return load(weights_[input] + output); }
  Floats add(Floats sums, Floats totals, int /*output*/) const { return sums + totals; }

 private:
  alignas(64) float weights_[kSpan][kPanelRows];
};

}  // namespace
}  // namespace warpfuse::cpu
