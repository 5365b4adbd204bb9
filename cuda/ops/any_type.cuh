// Elements whose type is known only at run time.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/ops/device_matrix.h"

namespace warpfuse::cuda {

__device__ __forceinline__ float read_any(DType dtype, const void* data, size_t index) {
  return with_type(dtype, [&]<class T>() -> float { return static_cast<const T*>(data)[index]; });
}

__device__ __forceinline__ void write_any(DType dtype, void* data, size_t index, float value) {
  with_type(dtype, [&]<class T>() { static_cast<T*>(data)[index] = value; });
}

// Of a gain or a bias that may be absent.
__device__ __forceinline__ float element_or(const TensorView& vector, int index, float otherwise) {
  if (vector.data == nullptr || index >= vector.columns) return otherwise;
  return read_any(vector.dtype, vector.data, index);
}

__device__ __forceinline__ float weight_at(const DeviceMatrix& matrix, int output, int input) {
  const PackedMatrix& packed = matrix.packed;
  if (packed.layout.type != QuantType::kNone) return packed.dequantize(output, input);
  return read_any(matrix.dtype, packed.data, index_in_matrix(output, input, packed.blocks));
}

WARPFUSE_HOST_DEVICE bool is_aligned(const void* address, size_t stride_bytes = 0) {
  return (reinterpret_cast<uintptr_t>(address) | stride_bytes) % 16 == 0;
}

}  // namespace warpfuse::cuda
