#include "cuda/load/pack.h"

#include "cuda/handles.h"
#include "cuda/stages/element.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = 256;

template <class From, class To>
__global__ void pack(const __grid_constant__ PackJob job) {
  const From* row = reinterpret_cast<const From*>(job.rows.data) + blockIdx.x * job.rows.row_stride;
  const int output = job.order.output_of(job.first_row + blockIdx.x);
  for (int input = threadIdx.x; input < job.rows.columns; input += kThreads) {
    static_cast<To*>(job.matrix.data)[index_in_matrix(output, input, job.matrix.blocks)] =
        static_cast<To>(static_cast<float>(row[input * job.rows.column_stride]));
  }
}

}  // namespace

void launch_pack(DType precision, const PackJob& job, cudaStream_t stream) {
  with_type(job.rows.dtype, [&]<class From>() {
    with_type(precision,
              [&]<class To>() { pack<From, To><<<job.rows.rows, kThreads, 0, stream>>>(job); });
  });
  check(cudaGetLastError(), "packing the weights");
}

}  // namespace warpfuse::cuda
