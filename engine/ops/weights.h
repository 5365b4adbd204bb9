// A matrix that is packed once, for many products.
#pragma once

#include <span>

#include "ops/cpu.h"

namespace warpfuse::ops {

// The weights that share a scale.
enum class Granularity : uint8_t { kTensor, kChannel, kGroup };

struct Quantization {
  QuantType type = QuantType::kInt8;
  Granularity granularity = Granularity::kChannel;
  int group_size = 0;  // only for kGroup, and at most kLargestFittedGroup
};

class Weights {
 public:
  Weights(const Cpu& cpu, const Matrix& source, DType dtype, WeightFormat format = {});

  // These two throw std::invalid_argument for a value that the result cannot hold.
  static Weights plain(const Cpu& cpu, const TensorView& values, DType dtype);
  static Weights quantized(const Cpu& cpu, const TensorView& values, Quantization how);
  // The inverse of read_codes().
  static Weights from_codes(const Cpu& cpu, const StoredCodes::Header& header, CodedRows codes);

  const cpu::PackedMatrix& matrix() const { return matrix_; }

  void read_rows(const Cpu& cpu, std::span<const int64_t> rows, float* to) const;
  void read_codes(const Cpu& cpu, CodedRows to) const;  // only if it is quantised

 private:
  cpu::PackedMatrix matrix_;
  Buffer<std::byte> memory_;
};

}  // namespace warpfuse::ops
