#include "checkpoint/tensor_source.h"

#include <utility>

namespace warpfuse {

std::vector<Matrix> TensorSource::matrices(const MatrixStack& stack) {
  std::vector<Matrix> each(stack.count);
  for (Matrix& one : each) one = matrix(stack.name, stack.outputs, stack.inputs);
  return each;
}

TensorView TensorSource::derive(const TensorView& stored, int64_t size, float offset,
                                float factor) {
  std::vector<float> values(size, offset);
  for (int64_t i = 0; i < stored.columns; ++i) values[i] += factor * stored.at(0, i);
  derived_.push_back({stored, offset, factor, std::move(values)});
  return TensorView::of_floats(derived_.back().values.data(), 1, size);
}

const TensorSource::Derived* TensorSource::derivation_of(const TensorView& view) const {
  for (const Derived& derived : derived_) {
    if (static_cast<const void*>(derived.values.data()) == view.data) return &derived;
  }
  return nullptr;
}

}  // namespace warpfuse
