// Quantised rows in memory of their own, and the weights that they stand for.
#pragma once

#include <vector>

#include "quant/format.h"

namespace warpfuse {

// Starts out as zeros.
class CodedBuffer {
 public:
  CodedBuffer(WeightFormat format, size_t rows, int columns)
      : codes_(rows * columns),
        scales_(rows * format.groups(columns)),
        subscales_(rows * format.subscales(columns)) {}

  CodedRows rows() { return {codes_.data(), scales_.data(), subscales_.data()}; }
  bool operator==(const CodedBuffer&) const = default;

 private:
  std::vector<uint8_t> codes_;
  std::vector<GroupScale> scales_;
  std::vector<uint8_t> subscales_;
};

// weight = level × scale - minimum
struct SubgroupScale {
  int zero = 0;
  float scale = 0;
  float minimum = 0;
};

// Of one column of a row, in any quantised format.
SubgroupScale scale_at(WeightFormat format, CodedRows row, int column);

// Gives the weights of one row, in any quantised format.
void dequantize(WeightFormat format, CodedRows row, int columns, float* to);

}  // namespace warpfuse
