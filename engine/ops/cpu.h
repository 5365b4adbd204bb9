// What the operations run on.
#pragma once

#include <memory>
#include <vector>

#include "core/arena.h"
#include "core/thread_pool.h"
#include "cpu/kernels.h"
#include "ops/calls.h"

namespace warpfuse::ops {

struct Cpu {
  const cpu::Kernels& kernels;
  ThreadPool& pool;

  void read(const TensorView& x, int64_t row, float* to) const {
    kernels.widen_row(x.dtype, x.address(row, 0), to, static_cast<int>(x.columns));
  }
  void read(const Heads& x, int head, int token, float* to) const {
    kernels.widen_row(x.dtype, x.address(head, token), to, x.size());
  }
  void write(const float* from, const Heads& y, int head, int token) const {
    kernels.narrow_row(y.dtype, from, y.address(head, token), y.size());
  }
};

// Aligned to a cache line, and not cleared.
template <class Element>
class Buffer {
 public:
  explicit Buffer(size_t count)
      : lines_(std::make_unique_for_overwrite<Line[]>(
            ceil_div(count * sizeof(Element), sizeof(Line)))) {}

  Element* data() const { return reinterpret_cast<Element*>(lines_.get()); }

 private:
  struct alignas(Arena::kAlignment) Line {
    std::byte bytes[Arena::kAlignment];
  };
  std::unique_ptr<Line[]> lines_;
};

// A norm with its vectors in FP32, as the kernels take it.
class WideNorm {
 public:
  WideNorm(const Cpu& cpu, const Norm& norm)
      : norm_{norm.kind, norm.epsilon, widen(cpu, norm.gain, gain_), widen(cpu, norm.bias, bias_)} {
  }
  WideNorm(const WideNorm&) = delete;
  WideNorm& operator=(const WideNorm&) = delete;

  const Norm& get() const { return norm_; }

 private:
  static TensorView widen(const Cpu& cpu, const TensorView& vector, std::vector<float>& values) {
    if (!vector) return {};
    values.resize(vector.columns);
    cpu.read(vector, 0, values.data());
    return TensorView::of_floats(values.data(), 1, vector.columns);
  }

  std::vector<float> gain_, bias_;
  Norm norm_;
};

}  // namespace warpfuse::ops
