// Softmax, the norms and GELU on rows of any type, width and alignment. A CTA takes a row, which
// its later passes find in the cache.
#include <algorithm>
#include <cfloat>

#include "cuda/common/epilogue.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/ops/any_type.cuh"
#include "cuda/ops/kernels.h"

namespace warpfuse::cuda {
namespace {

constexpr int kMostThreads = 1024;

// Neighbouring elements, which move together where they are aligned.
template <class T, int kSize>
struct alignas(kSize * sizeof(T) < 16 ? kSize * sizeof(T) : 16) Run {
  T values[kSize];

  __device__ __forceinline__ static bool is_whole(const void* row, int first, int columns) {
    return is_aligned(row) && first + kSize <= columns;
  }

  template <class Visitor>
  __device__ __forceinline__ static void for_each(Visitor visit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) visit(i);
  }
};

// Elements past the row's end read as `padding`.
template <class T, int kSize>
__device__ __forceinline__ Run<float, kSize> load_run(const void* row, int first, int columns,
                                                      float padding) {
  const T* from = static_cast<const T*>(row) + first;
  Run<float, kSize> run;
  if (Run<T, kSize>::is_whole(row, first, columns)) {
    const auto stored = *reinterpret_cast<const Run<T, kSize>*>(from);
    run.for_each([&](int i) { run.values[i] = stored.values[i]; });
  } else {
    run.for_each([&](int i) { run.values[i] = first + i < columns ? float{from[i]} : padding; });
  }
  return run;
}

// Of a gain or a bias that may be absent.
template <int kSize>
__device__ __forceinline__ Run<float, kSize> run_or(const TensorView& vector, int first,
                                                    float otherwise) {
  const int columns = vector.data == nullptr ? 0 : vector.columns;
  return with_type(vector.dtype, [&]<class T>() {
    return load_run<T, kSize>(vector.data, first, columns, otherwise);
  });
}

// A thread has the same columns whatever the alignment, so sums keep their order.
template <class T>
class OwnColumns {
 public:
  static constexpr int kRun = 16 / sizeof(T);
  using Floats = Run<float, kRun>;

  __device__ __forceinline__ OwnColumns(const TensorView& x, const ops::Target& y)
      : from_(reinterpret_cast<const T*>(x.data) + blockIdx.x * x.row_stride),
        to_(reinterpret_cast<T*>(y.data) + blockIdx.x * y.row_stride),
        columns_(x.columns) {}

  // Calls `visit(run, first_column)`.
  template <class Visitor>
  __device__ __forceinline__ void read(float padding, Visitor visit) const {
#pragma unroll 1
    for (int first = (blockIdx.y * blockDim.x + threadIdx.x) * kRun; first < columns_;
         first += gridDim.y * blockDim.x * kRun) {
      visit(load_run<T, kRun>(from_, first, columns_, padding), first);
    }
  }

  // Writes what `change(run, first_column)` leaves in each run.
  template <class Change>
  __device__ __forceinline__ void write(Change change) const {
    read(0, [&](Floats run, int first) {
      change(run, first);
      Run<T, kRun> rounded;
      run.for_each([&](int i) { rounded.values[i] = run.values[i]; });
      if (Run<T, kRun>::is_whole(to_, first, columns_)) {
        *reinterpret_cast<Run<T, kRun>*>(to_ + first) = rounded;
      } else {
        run.for_each([&](int i) {
          if (first + i < columns_) to_[first + i] = rounded.values[i];
        });
      }
    });
  }

 private:
  const T* from_;
  T* to_;
  int columns_;
};

template <class T>
__global__ void __launch_bounds__(kMostThreads) softmax(const TensorView x, const ops::Target y) {
  const OwnColumns<T> columns(x, y);
  float own_peak = -FLT_MAX;
  float own_total = 0;
  columns.read(-INFINITY, [&](const auto& run, int /*first*/) {
    const float earlier_peak = own_peak;
    for (const float value : run.values) own_peak = fmaxf(own_peak, value);
    own_total *= expf(earlier_peak - own_peak);
    for (const float value : run.values) own_total += expf(value - own_peak);
  });
  const float peak = reduce_cta(own_peak, [](float a, float b) { return fmaxf(a, b); });
  const float share =
      1 / reduce_cta(own_total * expf(own_peak - peak), [](float a, float b) { return a + b; });
  columns.write([&](auto& run, int /*first*/) {
    for (float& value : run.values) value = expf(value - peak) * share;
  });
}

// The mean is taken off before the squares are, which keeps a small spread around a large one.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    normalize(const TensorView x, const ops::Target y, const Norm norm) {
  const OwnColumns<T> columns(x, y);
  float mean = 0;
  if (subtracts_mean(norm.kind)) {
    columns.read(0, [&](const auto& run, int /*first*/) {
      for (const float value : run.values) mean += value;
    });
    mean = reduce_cta(mean, [](float a, float b) { return a + b; }) / x.columns;
  }
  float squares = 0;
  columns.read(mean, [&](const auto& run, int /*first*/) {
    for (const float value : run.values) squares = fmaf(value - mean, value - mean, squares);
  });
  squares = reduce_cta(squares, [](float a, float b) { return a + b; });
  const float scale = rsqrtf(squares / x.columns + norm.epsilon);
  columns.write([&](auto& run, int first) {
    const auto gain = run_or<OwnColumns<T>::kRun>(norm.gain, first, 1);
    const auto bias = run_or<OwnColumns<T>::kRun>(norm.bias, first, 0);
    run.for_each([&](int i) {
      run.values[i] = fmaf((run.values[i] - mean) * scale, gain.values[i], bias.values[i]);
    });
  });
}

// The CTAs along y share a row.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    activate_rows(const TensorView x, const ops::Target y, const Activation activation) {
  OwnColumns<T>(x, y).write([&](auto& run, int /*first*/) {
#pragma unroll
    for (float& value : run.values) value = activate<float>(activation, value);
  });
}

// One for every two runs of 16 bytes, up to a CTA's limit.
int threads_for(const TensorView& x) {
  const int64_t wanted = ceil_div<int64_t>(x.columns * size_of(x.dtype), 32);
  return round_up<int>(std::min<int64_t>(wanted, kMostThreads), 32);
}

}  // namespace

void launch_softmax(const OpsContext& context, const TensorView& x, ops::Target y) {
  with_type(x.dtype,
            [&]<class T>() { softmax<T><<<x.rows, threads_for(x), 0, context.stream>>>(x, y); });
}

void launch_normalize(const OpsContext& context, const Norm& norm, const TensorView& x,
                      ops::Target y) {
  with_type(x.dtype, [&]<class T>() {
    normalize<T><<<x.rows, threads_for(x), 0, context.stream>>>(x, y, norm);
  });
}

void launch_activate(const OpsContext& context, Activation activation, const TensorView& x,
                     ops::Target y) {
  const dim3 grid(x.rows, std::clamp<int64_t>(x.columns / (16 * kMostThreads), 1, 1024));
  with_type(x.dtype, [&]<class T>() {
    activate_rows<T><<<grid, threads_for(x), 0, context.stream>>>(x, y, activation);
  });
}

}  // namespace warpfuse::cuda
