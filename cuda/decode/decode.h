// The persistent kernel that walks a range of ops for up to kPassRows rows.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "cuda/ops.h"

namespace warpfuse::cuda {

struct DecodeArguments {
  const Op* ops;  // in device memory
  int op_count;
  int row_count;
  int ring_slots;
  int slots_in_flight;
  uint64_t* arrivals;  // at the grid barrier: only grows, and ends a launch a multiple of the grid
  SpinLimit spin_limit;
  Workspace space;
  Row rows[kPassRows];
};

class DecodeKernel {
 public:
  // `shared_bytes` is the most that a CTA may use.
  DecodeKernel(DType precision, const CacheLayout& cache, int ctas, size_t shared_bytes);

  // Fills in the ring's sizes.
  void launch(DecodeArguments& arguments, cudaStream_t stream) const;

 private:
  const void* narrow_;  // up to 8 rows
  const void* wide_;
  int ctas_;
  int ring_slots_;
};

}  // namespace warpfuse::cuda
