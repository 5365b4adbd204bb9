// What a single operation runs with: the caller's stream, and what is known of its GPU.
#pragma once

#include <memory>

#include "cuda/common/handles.h"
#include "cuda/common/pass.h"

namespace warpfuse::cuda {

// While it lives, this thread may allocate and wait although some other stream is being captured.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct FreeInStream {
  cudaStream_t stream;
  void operator()(std::byte* memory) const { cudaFreeAsync(memory, stream); }
};

// Lasts for the work that is queued during its life.
using Temporary = std::unique_ptr<std::byte, FreeInStream>;

struct OpsContext : LaunchContext {
  int index;
  size_t shared_bytes;  // that a CTA may use
  cudaMemPool_t pool;

  // Throws DeviceError for a GPU that the engine could not use either.
  static OpsContext of(int index, cudaStream_t stream);

  Temporary allocate(size_t bytes) const;
  void expect_products_in(DType dtype) const;  // or it throws DeviceError
  bool capturing() const;

  // In either direction. Waits until it is done.
  void copy(void* to, const void* from, size_t bytes) const;
  void refuse_capture() const;
};

}  // namespace warpfuse::cuda
