#include <algorithm>

#include "ops/ops.h"

namespace warpfuse::ops {
namespace {

constexpr int64_t kElementsPerTask = 1 << 14;

// Calls transform(x, y, size) on each row, in FP32.
template <class Transform>
void transform_rows(const Cpu& cpu, const TensorView& x, Target y, const Transform& transform) {
  const auto size = static_cast<int>(x.columns);
  const int64_t step = ceil_div(kElementsPerTask, x.columns);
  cpu.pool.parallel_for(static_cast<int>(ceil_div(x.rows, step)), [&](int task) {
    const Buffer<float> wide(x.dtype == DType::kF32 ? 0 : size);
    for (int64_t row = task * step; row < std::min((task + 1) * step, x.rows); ++row) {
      if (x.dtype == DType::kF32) {
        transform(reinterpret_cast<const float*>(x.address(row, 0)),
                  reinterpret_cast<float*>(y.address(row)), size);
      } else {
        cpu.read(x, row, wide.data());
        transform(wide.data(), wide.data(), size);
        cpu.kernels.narrow_row(y.dtype, wide.data(), y.address(row), size);
      }
    }
  });
}

}  // namespace

void softmax(const Cpu& cpu, const TensorView& x, Target y) {
  transform_rows(cpu, x, y, cpu.kernels.softmax);
}

void normalize(const Cpu& cpu, const Norm& norm, const TensorView& x, Target y) {
  const WideNorm wide(cpu, norm);
  transform_rows(cpu, x, y, [&](const float* from, float* to, int size) {
    cpu.kernels.normalize(wide.get(), from, to, size);
  });
}

void activate(const Cpu& cpu, Activation activation, const TensorView& x, Target y) {
  transform_rows(cpu, x, y, [&](const float* from, float* to, int size) {
    cpu.kernels.activate_row(activation, from, to, size);
  });
}

}  // namespace warpfuse::ops
