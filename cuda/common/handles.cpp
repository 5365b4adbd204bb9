#include "cuda/common/handles.h"

#include <dlfcn.h>

#include "core/error.h"

namespace warpfuse::cuda {

void* find_in_driver(const char* name) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (function == nullptr) fail<DeviceError>("the NVIDIA driver lacks ", name, ". Update it");
  return function;
}

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  fail<DeviceError>("CUDA failed while ", action, ": ", cudaGetErrorString(status));
}

DeviceMemory allocate_device(size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    size_t free = 0;
    size_t total = 0;
    cudaMemGetInfo(&free, &total);
    fail<DeviceError>("the GPU is out of memory: ", bytes, " bytes are needed and ", free,
                      " are free. Lower kv_cache_tokens or max_context, or free the GPU");
  }
  check(status, "reserving GPU memory");
  return DeviceMemory(memory);
}

PinnedMemory allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "reserving pinned host memory");
  return PinnedMemory(memory);
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

float time_launches(cudaStream_t stream, const std::function<void()>& launch) {
  const Event start = make_event(cudaEventDefault);
  const Event end = make_event(cudaEventDefault);
  check(cudaEventRecord(start.get(), stream), "timing kernels");
  launch();
  check(cudaEventRecord(end.get(), stream), "timing kernels");
  check(cudaEventSynchronize(end.get()), "timing kernels");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "timing kernels");
  return milliseconds;
}

DeviceScope::DeviceScope(int index) noexcept {
  static const auto get_context = WARPFUSE_DRIVER(cuCtxGetCurrent);
  get_context(&previous_context_);
  status_ = cudaSetDevice(index);
}

DeviceScope::~DeviceScope() {
  static const auto set_context = WARPFUSE_DRIVER(cuCtxSetCurrent);
  set_context(previous_context_);
}

}  // namespace warpfuse::cuda
