// Converting a checkpoint's rows to the packed layout, on the GPU. All pointers are the device's.
#pragma once

#include <cuda_runtime_api.h>

#include "core/tensor.h"
#include "cuda/common/packed_matrix.h"

namespace warpfuse::cuda {

// Where some consecutive rows of a tensor go.
struct PackTarget {
  int first_row;  // their place in the whole tensor
  RowOrder order;
  PackedMatrix matrix;  // starts as zeros
  WeightFormat format;

  WARPFUSE_HOST_DEVICE int output_of(int row) const { return order.output_of(first_row + row); }
};

// An Encoding's arrays by column. The first two are as Encoding::padded() gives them.
struct ColumnWeights {
  const float* scales;
  const float* importance;
  const int32_t* order;  // may be null
};

void pack_floats(const TensorView& rows, DType dtype, const PackTarget& target,
                 cudaStream_t stream);

void pack_codes(CodedRows rows, int count, int columns, const PackTarget& target,
                cudaStream_t stream);

// Gives the codes that encode() gives on the host.
void quantize_and_pack(const TensorView& rows, ColumnWeights weights, const PackTarget& target,
                       cudaStream_t stream);

}  // namespace warpfuse::cuda
