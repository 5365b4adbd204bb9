// Softmax, the norms and GELU on rows of any type, width and alignment. A CTA takes a row, which
// its later passes find in the cache.
#include <algorithm>
#include <cfloat>

#include "cuda/single/any_type.cuh"
#include "cuda/single/kernels.h"
#include "cuda/stages/epilogue.cuh"
#include "cuda/stages/reduce.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kMostThreads = 1024;

// A thread has the same columns whatever the alignment, so sums keep their order.
template <class T>
class OwnColumns {
 public:
  __device__ __forceinline__ OwnColumns(const TensorView& x, const ops::Target& y)
      : from_(reinterpret_cast<const T*>(x.data) + blockIdx.x * x.row_stride),
        to_(reinterpret_cast<T*>(y.data) + blockIdx.x * y.row_stride),
        columns_(x.columns) {}

  // Calls `visit(value)`.
  template <class Visitor>
  __device__ __forceinline__ void read(Visitor visit) const {
    for_each_run([&](int first) {
      const Run run = load(first);
      for_each_in(first, [&](int i) { visit(static_cast<float>(run.values[i])); });
    });
  }

  // Writes `map(value, column)`.
  template <class Map>
  __device__ __forceinline__ void write(Map map) const {
    for_each_run([&](int first) {
      Run run = load(first);
      for_each_in(first, [&](int i) { run.values[i] = map(run.values[i], first + i); });
      if (is_whole(to_, first)) return void(*reinterpret_cast<Run*>(to_ + first) = run);
      for_each_in(first, [&](int i) { to_[first + i] = run.values[i]; });
    });
  }

 private:
  static constexpr int kRun = 16 / sizeof(T);
  struct alignas(16) Run {
    T values[kRun];
  };

  template <class Visitor>
  __device__ __forceinline__ void for_each_run(Visitor visit) const {
#pragma unroll 1
    for (int first = (blockIdx.y * blockDim.x + threadIdx.x) * kRun; first < columns_;
         first += gridDim.y * blockDim.x * kRun) {
      visit(first);
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_in(int first, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (first + i < columns_) visit(i);
    }
  }

  __device__ __forceinline__ bool is_whole(const T* row, int first) const {
    return is_aligned(row) && first + kRun <= columns_;
  }

  __device__ __forceinline__ Run load(int first) const {
    if (is_whole(from_, first)) return *reinterpret_cast<const Run*>(from_ + first);
    Run run{};
    for_each_in(first, [&](int i) { run.values[i] = from_[first + i]; });
    return run;
  }

  const T* from_;
  T* to_;
  int columns_;
};

template <class T>
__global__ void __launch_bounds__(kMostThreads) softmax(const TensorView x, const ops::Target y) {
  const OwnColumns<T> columns(x, y);
  float own_peak = -FLT_MAX;
  float own_total = 0;
  columns.read([&](float value) {
    const float ratio = expf(-fabsf(value - own_peak));
    own_total = value > own_peak ? fmaf(own_total, ratio, 1) : own_total + ratio;
    own_peak = fmaxf(own_peak, value);
  });
  const float peak = reduce_cta(own_peak, [](float a, float b) { return fmaxf(a, b); });
  const float share =
      1 / reduce_cta(own_total * expf(own_peak - peak), [](float a, float b) { return a + b; });
  columns.write([&](float value, int /*column*/) { return expf(value - peak) * share; });
}

// The mean is taken off before the squares are, which keeps a small spread around a large one.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    normalize(const TensorView x, const ops::Target y, const Norm norm) {
  const OwnColumns<T> columns(x, y);
  float mean = 0;
  if (norm.kind == NormKind::kLayer) {
    columns.read([&](float value) { mean += value; });
    mean = reduce_cta(mean, [](float a, float b) { return a + b; }) / x.columns;
  }
  float squares = 0;
  columns.read([&](float value) { squares = fmaf(value - mean, value - mean, squares); });
  squares = reduce_cta(squares, [](float a, float b) { return a + b; });
  const float scale = rsqrtf(squares / x.columns + norm.epsilon);
  columns.write([&](float value, int column) {
    return fmaf((value - mean) * scale, element_or(norm.gain, column, 1),
                element_or(norm.bias, column, 0));
  });
}

// The CTAs along y share a row.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    activate_rows(const TensorView x, const ops::Target y, const Activation activation) {
  OwnColumns<T>(x, y).write(
      [&](float value, int /*column*/) { return activate<float>(activation, value); });
}

// Each has two runs of 16 bytes, as far as there are threads.
int threads_for(const TensorView& x) {
  const int64_t wanted = ceil_div<int64_t>(x.columns * size_of(x.dtype), 32);
  return round_up<int>(std::min<int64_t>(wanted, kMostThreads), 32);
}

}  // namespace

void launch_softmax(const SingleContext& context, const TensorView& x, ops::Target y) {
  with_type(x.dtype,
            [&]<class T>() { softmax<T><<<x.rows, threads_for(x), 0, context.stream>>>(x, y); });
}

void launch_normalize(const SingleContext& context, const Norm& norm, const TensorView& x,
                      ops::Target y) {
  with_type(x.dtype, [&]<class T>() {
    normalize<T><<<x.rows, threads_for(x), 0, context.stream>>>(x, y, norm);
  });
}

void launch_activate(const SingleContext& context, Activation activation, const TensorView& x,
                     ops::Target y) {
  const dim3 grid(x.rows, std::clamp<int64_t>(x.columns / (16 * kMostThreads), 1, 1024));
  with_type(x.dtype, [&]<class T>() {
    activate_rows<T><<<grid, threads_for(x), 0, context.stream>>>(x, y, activation);
  });
}

}  // namespace warpfuse::cuda
