#include "model/row_norms.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace warpfuse {
namespace {

float weighted_norm(const float* row, const std::vector<float>& weights) {
  constexpr size_t kLanes = 16;  // lets the compiler use vectors
  std::array<float, kLanes> sums{};
  const auto add = [&](size_t lane, size_t i) {
    sums[lane] += (row[i] * weights[i]) * (row[i] * weights[i]);
  };
  const size_t whole = weights.size() / kLanes * kLanes;
  for (size_t first = 0; first < whole; first += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) add(lane, first + lane);
  }
  for (size_t i = whole; i < weights.size(); ++i) add(0, i);
  return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0F));
}

}  // namespace

std::vector<float> read_vector(const TensorView& vector) {
  std::vector<float> values(vector.columns);
  Matrix(vector).read_floats(values.data());
  return values;
}

std::vector<float> weighted_row_norms(const Matrix& matrix, const std::vector<float>& weights,
                                      ThreadPool& pool) {
  constexpr int kRowsAtOnce = 16;
  std::vector<float> norms(matrix.rows());
  const int share = ceil_div(matrix.rows(), pool.threads());
  pool.parallel_for(pool.threads(), [&](int task) {
    std::vector<float> rows(kRowsAtOnce * weights.size());
    const int end = std::min((task + 1) * share, matrix.rows());
    for (int first = task * share; first < end; first += kRowsAtOnce) {
      const int count = std::min(kRowsAtOnce, end - first);
      matrix.slice_rows(first, count).read_floats(rows.data());
      for (int row = 0; row < count; ++row) {
        norms[first + row] = weighted_norm(&rows[row * weights.size()], weights);
      }
    }
  });
  return norms;
}

}  // namespace warpfuse
