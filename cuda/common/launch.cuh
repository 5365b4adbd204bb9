// Programmatic dependent launch: on sm_90, each kernel starts up while the one before it still
// runs.
#pragma once

#include "cuda/common/handles.h"
#include "cuda/common/limits.h"
#include "cuda/common/pass.h"
#include "cuda/common/target.h"

namespace warpfuse::cuda {

struct LaunchShape {
  int ctas;
  int threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // CTAs
};

// A kernel that launch_dependent() starts calls this before it touches what the one before may
// still use.
__device__ __forceinline__ void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's CTAs start wherever there is room, once all of this one's have called it.
__device__ __forceinline__ void launch_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void grid_dependency_sync() {
  wait_for_prior_grid();
  launch_next_grid();
}

// The driver would otherwise load it lazily at its first launch, when memory may have run out.
template <class... Parameters>
void load_kernel(void (*kernel)(Parameters...)) {
  allow_shared_memory(reinterpret_cast<const void*>(kernel), 0);
}

template <class... Parameters, class... Arguments>
void launch_dependent(const LaunchContext& context, void (*kernel)(Parameters...),
                      LaunchShape shape, const Arguments&... arguments) {
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {shape.cluster, 1, 1};
  const unsigned count = !context.sm90 ? 0 : shape.cluster > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{dim3(shape.ctas), dim3(shape.threads), shape.shared_bytes,
                                  context.stream,   attributes,          count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace warpfuse::cuda
