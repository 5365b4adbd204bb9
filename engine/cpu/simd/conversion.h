// Rows of any floating-point type, to and from FP32.
#pragma once

#include "cpu/simd/vectors.h"

namespace warpfuse::cpu {
namespace {

inline void widen_row(DType dtype, const std::byte* x, float* y, int size) {
  with_element_type(dtype, [&]<class Element>() {
    const auto* from = reinterpret_cast<const Element*>(x);
    int index = 0;
    for (; index + kLanes <= size; index += kLanes) store(load(from + index), y + index);
    for (; index < size; ++index) y[index] = widen(from[index]);
  });
}

inline void narrow_row(DType dtype, const float* x, std::byte* y, int size) {
  with_element_type(dtype, [&]<class Element>() {
    auto* to = reinterpret_cast<Element*>(y);
    int index = 0;
    for (; index + kLanes <= size; index += kLanes) store(load(x + index), to + index);
    for (; index < size; ++index) narrow(x[index], to[index]);
  });
}

}  // namespace
}  // namespace warpfuse::cpu
