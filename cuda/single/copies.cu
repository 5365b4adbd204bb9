// From a caller's layout to a kernel's, and back.
#include "cuda/attention/strided.h"
#include "cuda/single/any_type.cuh"
#include "cuda/single/kernels.h"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

struct AnyLines {
  HeadLines lines;
  DType dtype;
  int size;

  explicit AnyLines(const ops::Heads& heads)
      : lines{heads.data, heads.strides[0], heads.strides[1], heads.strides[2]},
        dtype(heads.dtype),
        size(heads.size()) {}

  __device__ size_t start(int3 line) const {
    return line.x * lines.batch_stride + line.y * lines.head_stride + line.z * lines.token_stride;
  }
};

// A warp takes a line.
__global__ void copy_any(const AnyLines from, const AnyLines to, const int3 shape, float factor) {
  const int index = blockIdx.x * kWarps + warp_index();
  const int3 line{index / shape.z / shape.y, index / shape.z % shape.y, index % shape.z};
  if (line.x >= shape.x) return;
#pragma unroll 4
  for (int i = lane_index(); i < to.size; i += 32) {
    const float value =
        i < from.size ? read_any(from.dtype, from.lines.data, from.start(line) + i) : 0;
    write_any(to.dtype, to.lines.data, to.start(line) + i, value * factor);
  }
}

__global__ void read_rows(const DeviceMatrix matrix, const int64_t* rows, float* to) {
  const int row = rows != nullptr ? rows[blockIdx.x] : blockIdx.x;
  to += static_cast<size_t>(blockIdx.x) * matrix.inputs;
  for (int i = threadIdx.x; i < matrix.inputs; i += kThreads) to[i] = weight_at(matrix, row, i);
}

__global__ void read_codes(const DeviceMatrix matrix, const CodedRows to) {
  const size_t row = blockIdx.x;
  const WeightFormat format = matrix.format;
  for (int i = threadIdx.x; i < matrix.inputs; i += kThreads) {
    const auto [word, shift] = matrix.packed.code_of(row, i);
    to.codes[row * matrix.inputs + i] = *word >> shift & ((1U << bits_of(format.codes)) - 1);
    if (i % format.group_size != 0) continue;
    to.scales[row * format.groups(matrix.inputs) + i / format.group_size] =
        *matrix.packed.scale_of(row, i);
  }
}

}  // namespace

void launch_copy(const SingleContext& context, const ops::Heads& from, const ops::Heads& to,
                 float factor) {
  const int lines = to.count() * to.tokens();
  if (lines == 0) return;
  copy_any<<<ceil_div(lines, kWarps), kThreads, 0, context.stream>>>(
      AnyLines(from), AnyLines(to), {to.shape[0], to.shape[1], to.shape[2]}, factor);
}

void launch_read_rows(const SingleContext& context, const DeviceMatrix& matrix, const int64_t* rows,
                      int count, float* to) {
  if (count > 0) read_rows<<<count, kThreads, 0, context.stream>>>(matrix, rows, to);
}

void launch_read_codes(const SingleContext& context, const DeviceMatrix& matrix, CodedRows to) {
  read_codes<<<matrix.outputs, kThreads, 0, context.stream>>>(matrix, to);
}

}  // namespace warpfuse::cuda
