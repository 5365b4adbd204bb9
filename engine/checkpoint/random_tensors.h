// Seeded weights for a model of any size, in a few dozen megabytes of host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/tensor_source.h"

namespace warpfuse {

// Every tensor is a view, at an offset of its own, of a pool of normal values. Its rows overlap.
class RandomTensors final : public TensorSource {
 public:
  explicit RandomTensors(DType dtype, bool mxfp4_stacks = false);

  bool has_module(const std::string& /*name*/) const override { return false; }
  TensorView matrix(const std::string& /*name*/, int64_t rows, int64_t columns) override {
    return weights_.take(rows, columns);
  }
  TensorView bias(const std::string& /*name*/, int64_t size) override {
    return weights_.take(1, size);
  }
  TensorView gain(const std::string& /*name*/, int64_t size) override {
    return gains_.take(1, size);
  }
  std::vector<Matrix> matrices(const MatrixStack& stack) override;

 private:
  class Pool {
   public:
    Pool(DType dtype, int64_t size, float mean);
    TensorView take(int64_t rows, int64_t columns);

   private:
    DType dtype_;
    std::vector<std::byte> bytes_;
    int64_t next_offset_ = 0;  // in elements
    int64_t rounds_ = 0;
  };

  Pool weights_;
  Pool gains_;
  bool mxfp4_stacks_;
  uint64_t next_seed_ = 0;  // of a matrix in MXFP4
};

}  // namespace warpfuse
