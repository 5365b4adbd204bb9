// Owners of CUDA's resources, and the one place where its errors become exceptions.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <string_view>

#include "core/handle.h"

namespace warpfuse::cuda {

// Throws DeviceError unless `status` is success. `action` reads like "copying the weights".
void check(cudaError_t status, std::string_view action);

// A function of the driver, which the runtime has loaded by now. Linking to the driver instead
// would keep the library from loading on a machine without one.
void* find_in_driver(const char* name);
#define WARPFUSE_DRIVER(name) reinterpret_cast<decltype(&name)>(find_in_driver(#name))

using DeviceMemory = Handle<void*, cudaFree>;
using PinnedMemory = Handle<void*, cudaFreeHost>;
using Stream = Handle<cudaStream_t, cudaStreamDestroy>;
using Event = Handle<cudaEvent_t, cudaEventDestroy>;

DeviceMemory allocate_device(size_t bytes);
PinnedMemory allocate_pinned(size_t bytes);  // kernels may use the same address
Stream make_stream();                        // does not wait for the default stream
Event make_event(unsigned flags = cudaEventDisableTiming);

// `from` is pinned, and stays as it is until the stream has made the copy.
template <class T>
void send(T* to, const T* from, size_t count, cudaStream_t stream) {
  check(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyHostToDevice, stream),
        "sending a step to the GPU");
}

// The milliseconds that a stream takes for what `launch` gives it. Waits for that.
float time_launches(cudaStream_t stream, const std::function<void()>& launch);

// Selects a GPU for this thread, then gives the thread back the context that it had, or none.
// cudaSetDevice could not do that: it would start a context on GPU 0, which may be someone else's.
class DeviceScope {
 public:
  explicit DeviceScope(int index) noexcept;
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  // Of cudaSetDevice, which can fail only on a GPU's first use or after a sticky error.
  cudaError_t status() const { return status_; }

 private:
  CUcontext previous_context_ = nullptr;
  cudaError_t status_;
};

}  // namespace warpfuse::cuda
