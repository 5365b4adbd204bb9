#include "cuda/common/handles.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "core/host_limits.h"

namespace warpfuse::cuda {
namespace {

int read_attribute(cudaDeviceAttr attribute) {
  int index = 0, value = 0;
  check(cudaGetDevice(&index), "reading the GPU's properties");
  check(cudaDeviceGetAttribute(&value, attribute, index), "reading the GPU's properties");
  return value;
}

int lowered_by(const char* variable, int value) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return value;
  char* end = nullptr;
  const long limit = std::strtol(text, &end, 10);
  if (*end != '\0' || limit < 1) {
    fail<std::invalid_argument>(variable, " is \"", text,
                                "\". Unset it, or give a whole number above 0");
  }
  return static_cast<int>(std::min<long>(value, limit));
}

}  // namespace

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

int count_multiprocessors() {
  return lowered_by("WARPFUSE_MULTIPROCESSORS", read_attribute(cudaDevAttrMultiProcessorCount));
}

size_t most_shared_bytes() {
  const int kilobytes = read_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) / 1024;
  return size_t{1024} * lowered_by("WARPFUSE_SHARED_KB", kilobytes);
}

size_t free_device_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
  // An integrated GPU has the host's memory, and CUDA counts the page cache there as used.
  if (read_attribute(cudaDevAttrIntegrated) != 0) free = available_host_bytes();
  // Kernels' code, the loader's landing buffer and the driver's rounding come on top of a model.
  constexpr int kHeadroom = 64;  // megabytes
  const int megabytes = lowered_by("WARPFUSE_MEMORY_MB", static_cast<int>(free >> 20));
  return static_cast<size_t>(std::max(megabytes - kHeadroom, 0)) << 20;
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

void allow_shared_memory(const void* kernel, size_t bytes) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  if (static_cast<size_t>(attributes.maxDynamicSharedSizeBytes) >= bytes) return;
  if (const size_t needed = attributes.sharedSizeBytes + bytes; needed > most_shared_bytes()) {
    fail<DeviceError>("the GPU gives a kernel ", most_shared_bytes(),
                      " bytes of shared memory, and this one needs ", needed,
                      ". Use the device \"cpu\"");
  }
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(bytes)),
        "giving a kernel its shared memory");
}

int resident_ctas(const void* kernel, int threads, size_t shared_bytes) {
  int ctas = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&ctas, kernel, threads, shared_bytes),
        "loading a kernel");
  if (ctas == 0) {
    fail<DeviceError>("the GPU has no room for a CTA of ", threads, " threads and ", shared_bytes,
                      " bytes of shared memory. Use the device \"cpu\"");
  }
  return ctas;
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
