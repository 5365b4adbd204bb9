// A base's matrix with an adapter's changes, computed as its rows are read.
#pragma once

#include <map>
#include <string>

#include "quant/matrix.h"

namespace warpfuse {

// weight + scale × left × right
struct LoraMerge {
  std::string name;  // for errors
  Matrix weight;
  TensorView left, right;  // optional: [rows, rank] and [rank, columns]
  float scale = 1;
  // DoRA, optional: the length that each row is then given, or in an embedding each column.
  TensorView row_lengths, column_lengths;
  // Rows that are replaced, each by its place in `new_rows`.
  std::map<int, int> replaced;
  TensorView new_rows;
};

// `stored` is the base's type, and `held` the one that a back end will round the result to.
//
// The base's weights lie exactly on the values of their type, so rounding to the nearest would undo
// every change of less than half a step. The result is rounded to `held` here, stochastically,
// which keeps any change on average. Its bits are the same on every machine, however it is read.
// Reading throws ModelError for a weight that is not finite.
Matrix merged(LoraMerge merge, DType stored, DType held);

}  // namespace warpfuse
