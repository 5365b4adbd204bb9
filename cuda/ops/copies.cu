// From a caller's layout to a kernel's, and back.
#include "cuda/attention/attention.h"
#include "cuda/ops/any_type.cuh"
#include "cuda/ops/kernels.h"

namespace warpfuse::cuda {
namespace {

constexpr int kCopyThreads = 256;
constexpr int kWarps = kCopyThreads / 32;

struct AnyHeads {
  HeadArray array;
  DType dtype;
  int size;

  explicit AnyHeads(const ops::Heads& heads)
      : array{heads.data, heads.strides[0], heads.strides[1], heads.strides[2]},
        dtype(heads.dtype),
        size(heads.size()) {}

  __device__ size_t start(int3 vector) const {
    return vector.x * array.batch_stride + vector.y * array.head_stride +
           vector.z * array.token_stride;
  }
};

// A warp takes a vector.
__global__ void copy_any(const AnyHeads from, const AnyHeads to, const int3 shape, float factor) {
  const int index = blockIdx.x * kWarps + warp_index();
  const int3 vector{index / shape.z / shape.y, index / shape.z % shape.y, index % shape.z};
  if (vector.x >= shape.x) return;
#pragma unroll 4
  for (int i = lane_index(); i < to.size; i += 32) {
    const float value =
        i < from.size ? read_any(from.dtype, from.array.data, from.start(vector) + i) : 0;
    write_any(to.dtype, to.array.data, to.start(vector) + i, value * factor);
  }
}

__global__ void read_rows(const DeviceMatrix matrix, const int64_t* rows, float* to) {
  const int row = rows != nullptr ? rows[blockIdx.x] : blockIdx.x;
  to += static_cast<size_t>(blockIdx.x) * matrix.inputs;
  for (int i = threadIdx.x; i < matrix.inputs; i += kCopyThreads) to[i] = weight_at(matrix, row, i);
}

__global__ void read_codes(const DeviceMatrix matrix, const CodedRows to) {
  const size_t row = blockIdx.x;
  const WeightFormat format = matrix.format;
  for (int i = threadIdx.x; i < matrix.inputs; i += kCopyThreads) {
    const auto [word, shift] = matrix.packed.code_of(row, i);
    to.codes[row * matrix.inputs + i] = *word >> shift & ((1U << bits_of(format.type)) - 1);
    if (i % format.group_size != 0) continue;
    to.scales[row * format.groups(matrix.inputs) + i / format.group_size] =
        *matrix.packed.scale_of(row, i);
  }
}

}  // namespace

void launch_copy(const OpsContext& context, const ops::Heads& from, const ops::Heads& to,
                 float factor) {
  const int vectors = to.count() * to.tokens();
  if (vectors == 0) return;
  copy_any<<<ceil_div(vectors, kWarps), kCopyThreads, 0, context.stream>>>(
      AnyHeads(from), AnyHeads(to), {to.shape[0], to.shape[1], to.shape[2]}, factor);
}

void launch_read_rows(const OpsContext& context, const DeviceMatrix& matrix, const int64_t* rows,
                      int count, float* to) {
  if (count > 0) read_rows<<<count, kCopyThreads, 0, context.stream>>>(matrix, rows, to);
}

void launch_read_codes(const OpsContext& context, const DeviceMatrix& matrix, CodedRows to) {
  read_codes<<<matrix.outputs, kCopyThreads, 0, context.stream>>>(matrix, to);
}

}  // namespace warpfuse::cuda
