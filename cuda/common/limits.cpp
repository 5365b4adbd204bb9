#include "cuda/common/limits.h"

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "core/host_limits.h"
#include "cuda/common/handles.h"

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

}  // namespace warpfuse::cuda
