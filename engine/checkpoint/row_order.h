// An order for Matrix::gather_rows, where a file arranges a projection's rows in another way.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace warpfuse {

// The rows lie in `groups` equal groups, such as heads, each with parts that are `sizes` long.
// Lists the first part of every group, then the second part of every group, and so on.
inline std::vector<int32_t> order_by_part(int groups, const std::vector<int>& sizes) {
  const int stride = std::reduce(sizes.begin(), sizes.end());
  std::vector<int32_t> order;
  for (int first = 0; const int size : sizes) {
    for (int group = 0; group < groups; ++group) {
      for (int row = first; row < first + size; ++row) order.push_back(group * stride + row);
    }
    first += size;
  }
  return order;
}

}  // namespace warpfuse
