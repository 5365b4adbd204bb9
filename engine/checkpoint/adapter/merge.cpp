#include "checkpoint/adapter/merge.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/math.h"
#include "model/row_norms.h"

namespace warpfuse {
namespace {

using Lanes = float __attribute__((vector_size(32)));
using UnalignedLanes = float __attribute__((vector_size(32), aligned(4), may_alias));

constexpr int kLanes = sizeof(Lanes) / sizeof(float);
constexpr int kTileRows = 8;  // whose sums stay in registers
// Of `right`, widened into L1. A power of two would collide there.
constexpr int kStripColumns = 120;

// Adds the product of [kTileRows, rank] and [rank, kLanes] to the first `rows` and `columns` of
// `to`.
void add_tile(const float* left, const float* right, int rank, int right_stride, int rows,
              int columns, float* to, size_t to_stride) {
  Lanes sums[kTileRows] = {};
  for (int k = 0; k < rank; ++k, right += right_stride) {
    const Lanes values = *reinterpret_cast<const UnalignedLanes*>(right);
#pragma GCC unroll kTileRows
    for (int row = 0; row < kTileRows; ++row) sums[row] += left[row * rank + k] * values;
  }
#pragma GCC unroll kTileRows
  for (int row = 0; row < kTileRows; ++row) {
    if (row >= rows) break;
    if (columns >= kLanes) {
      *reinterpret_cast<UnalignedLanes*>(to + row * to_stride) += sums[row];
    } else {
      const Lanes sum = sums[row];
      for (int lane = 0; lane < columns; ++lane) to[row * to_stride + lane] += sum[lane];
    }
  }
}

void add_product(const LoraMerge& merge, int first_row, int count, float* to) {
  const auto rank = static_cast<int>(merge.left.columns);
  const int columns = merge.weight.columns();
  std::vector<float> left(static_cast<size_t>(round_up(count, kTileRows)) * rank);
  Matrix(merge.left.slice_rows(first_row, count)).read_floats(left.data());
  for (float& value : left) value *= merge.scale;

  std::vector<float> strip(static_cast<size_t>(rank) * kStripColumns + kLanes);
  for (int start = 0; start < columns; start += kStripColumns) {
    const int width = std::min(kStripColumns, columns - start);
    Matrix(merge.right.slice_columns(start, width)).read_floats(strip.data());
    for (int row = 0; row < count; row += kTileRows) {
      for (int column = 0; column < width; column += kLanes) {
        add_tile(&left[static_cast<size_t>(row) * rank], &strip[column], rank, width, count - row,
                 width - column, to + static_cast<size_t>(row) * columns + start + column, columns);
      }
    }
  }
}

void read_sums(const LoraMerge& merge, int first_row, int count, float* to) {
  merge.weight.slice_rows(first_row, count).read_floats(to);
  if (merge.left) add_product(merge, first_row, count, to);
}

// What gives each column its length. This reads the whole matrix.
std::vector<float> column_factors(const LoraMerge& merge) {
  constexpr int kRowsAtOnce = 64;
  const size_t columns = merge.weight.columns();
  std::vector<double> squares(columns);
  std::vector<float> block(kRowsAtOnce * columns);
  for (int first = 0; first < merge.weight.rows(); first += kRowsAtOnce) {
    const int count = std::min(kRowsAtOnce, merge.weight.rows() - first);
    read_sums(merge, first, count, block.data());
    for (const float* row = block.data(); row < block.data() + count * columns; row += columns) {
      for (size_t i = 0; i < columns; ++i) squares[i] += row[i] * row[i];
    }
  }
  std::vector<float> factors = read_vector(merge.column_lengths);
  for (size_t i = 0; i < columns; ++i) factors[i] /= static_cast<float>(std::sqrt(squares[i]));
  return factors;
}

void set_length(std::span<float> row, float length) {
  double squares = 0;
  for (const float value : row) squares += value * value;
  const auto factor = static_cast<float>(length / std::sqrt(squares));
  for (float& value : row) value *= factor;
}

// Adds a hash of each element's place to the bits that `held` lacks, and then clears them.
void round_stochastically(std::span<float> row, uint32_t place, DType held) {
  const int lost_bits = held == DType::kBF16 ? 16 : 13;
  for (float& value : row) {
    uint32_t hash = place++ * 0x9e3779b1U;
    hash = (hash ^ hash >> 15) * 0x85ebca6bU;
    const uint32_t bits = std::bit_cast<uint32_t>(value) + (hash >> (32 - lost_bits));
    value = std::bit_cast<float>(bits >> lost_bits << lost_bits);
  }
}

bool all_finite(std::span<const float> row) {
  int finite = 1;
  for (const float value : row) finite &= static_cast<int>(std::isfinite(value));
  return finite != 0;
}

class MergedRows {
 public:
  MergedRows(LoraMerge merge, DType held) : merge_(std::move(merge)), held_(held) {
    if (merge_.column_lengths) column_factors_ = column_factors(merge_);
  }

  void operator()(int first_row, int count, float* to) const {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return read_with_avx2(first_row, count, to);
#endif
    read(first_row, count, to);
  }

 private:
#ifdef __x86_64__
  [[gnu::target("avx2"), gnu::flatten]] void read_with_avx2(int first_row, int count,
                                                            float* to) const {
    read(first_row, count, to);
  }
#endif

  void read(int first_row, int count, float* to) const {
    read_sums(merge_, first_row, count, to);
    const size_t columns = merge_.weight.columns();
    for (int index = first_row; index < first_row + count; ++index, to += columns) {
      const std::span row(to, columns);
      if (merge_.row_lengths) set_length(row, merge_.row_lengths.at(0, index));
      for (size_t i = 0; i < column_factors_.size(); ++i) row[i] *= column_factors_[i];
      if (const auto place = merge_.replaced.find(index); place != merge_.replaced.end()) {
        Matrix(merge_.new_rows.slice_rows(place->second, 1)).read_floats(to);
      }
      if (!all_finite(row)) {
        fail<ModelError>(merge_.name, " is infinite or NaN with the adapter, whose training ",
                         "probably diverged; use an earlier checkpoint of it");
      }
      if (held_ != DType::kF32) round_stochastically(row, index * columns, held_);
    }
  }

  LoraMerge merge_;
  DType held_;
  std::vector<float> column_factors_;
};

}  // namespace

Matrix merged(LoraMerge merge, DType stored, DType held) {
  if (!merge.left && merge.replaced.empty() && merge.weight.dtype() == stored) return merge.weight;
  ComputedRows rows{merge.weight.rows(), merge.weight.columns(), stored};
  rows.read = MergedRows(std::move(merge), held);
  return Matrix(std::move(rows));
}

}  // namespace warpfuse
