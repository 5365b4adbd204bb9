// Where a family gets its tensors: a checkpoint's files, or a random pool.
#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "quant/matrix.h"

namespace warpfuse {

// A matrix for each expert, stored as one tensor of [count, outputs, inputs].
struct MatrixStack {
  std::string name;  // of that tensor
  int count = 0;
  int outputs = 0;
  int inputs = 0;
  bool transposed = false;  // to [count, inputs, outputs], unless it is in MXFP4
};

// Views live as long as the source. A missing or misshapen tensor is a ModelError.
class TensorSource {
 public:
  // A vector that the loader computed, in FP32: offset + factor × stored.
  struct Derived {
    TensorView stored;  // empty for a constant
    float offset = 0;
    float factor = 1;
    std::vector<float> values;
  };

  virtual ~TensorSource() = default;

  // Whether any tensor is stored under a module such as "lm_head".
  virtual bool has_module(const std::string& name) const = 0;

  virtual TensorView matrix(const std::string& name, int64_t rows, int64_t columns) = 0;
  virtual TensorView bias(const std::string& name, int64_t size) = 0;
  virtual TensorView gain(const std::string& name, int64_t size) = 0;
  // The taps of a depthwise convolution, which are stored as [channels, 1, taps].
  virtual TensorView taps(const std::string& name, int64_t channels, int64_t taps) {
    return matrix(name, channels, taps);
  }

  // All the elements of a tensor of floats, of any shape, as one row. Empty if there is none.
  virtual TensorView optional_floats(const std::string& /*name*/) const { return {}; }
  // Likewise for a tensor of I64.
  virtual std::vector<int64_t> optional_integers(const std::string& /*name*/) const { return {}; }

  // The weight of a linear layer that is quantised. Empty for any other.
  virtual Matrix codes(const std::string& /*module*/, int /*outputs*/, int /*inputs*/) const {
    return {};
  }

  // The weight of a token embedding, which may be quantised.
  virtual Matrix embedding(const std::string& module, int rows, int columns) {
    return matrix(module + ".weight", rows, columns);
  }

  // Quantised or not. A source with a module for each expert is asked for no stack.
  virtual std::vector<Matrix> matrices(const MatrixStack& stack);

  // A linear layer's weight as [outputs, inputs], with whatever an adapter adds to it.
  virtual Matrix adapted(const std::string& /*module*/, Matrix weight) { return weight; }

  TensorView derive(const TensorView& stored, int64_t size, float offset, float factor);
  // How `view` was made, or null if it is not from `derive`.
  const Derived* derivation_of(const TensorView& view) const;

 private:
  std::list<Derived> derived_;
};

}  // namespace warpfuse
