// Converting a checkpoint's rows to the packed layout, on the GPU.
#pragma once

#include <cuda_runtime_api.h>

#include "core/tensor.h"
#include "cuda/ops.h"

namespace warpfuse::cuda {

struct PackJob {
  TensorView rows;  // in device memory
  int first_row;    // their place in the whole tensor
  RowOrder order;
  PackedMatrix matrix;  // its padding is left as it is
};

void launch_pack(DType precision, const PackJob& job, cudaStream_t stream);

}  // namespace warpfuse::cuda
