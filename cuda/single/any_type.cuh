// Elements whose type is known only at run time.
#pragma once

#include "cuda/single/device_matrix.h"
#include "cuda/stages/element.cuh"

namespace warpfuse::cuda {

__device__ __forceinline__ float read_any(DType dtype, const void* data, size_t index) {
  if (dtype == DType::kF32) return static_cast<const float*>(data)[index];
  if (dtype == DType::kF16) return static_cast<const __half*>(data)[index];
  return static_cast<const __nv_bfloat16*>(data)[index];
}

__device__ __forceinline__ void write_any(DType dtype, void* data, size_t index, float value) {
  if (dtype == DType::kF32) static_cast<float*>(data)[index] = value;
  if (dtype == DType::kF16) static_cast<__half*>(data)[index] = value;
  if (dtype == DType::kBF16) static_cast<__nv_bfloat16*>(data)[index] = value;
}

// Of a gain or a bias that may be absent.
__device__ __forceinline__ float element_or(const TensorView& vector, int index, float otherwise) {
  if (vector.data == nullptr || index >= vector.columns) return otherwise;
  return read_any(vector.dtype, vector.data, index);
}

__device__ __forceinline__ float weight_at(const DeviceMatrix& matrix, int output, int input) {
  const PackedMatrix& packed = matrix.packed;
  if (packed.layout.codes != Codes::kNone) return packed.dequantize(output, input);
  return read_any(matrix.dtype, packed.data, index_in_matrix(output, input, packed.blocks));
}

WARPFUSE_HOST_DEVICE bool is_aligned(const void* address, size_t stride_bytes = 0) {
  return (reinterpret_cast<uintptr_t>(address) | stride_bytes) % 16 == 0;
}

}  // namespace warpfuse::cuda
