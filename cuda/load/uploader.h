// Streams weights to the GPU through two pinned buffers: the host fills one from the mapped files
// while the GPU copies and packs the other.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "core/tensor.h"
#include "core/thread_pool.h"
#include "cuda/handles.h"
#include "cuda/ops.h"

namespace warpfuse::cuda {

class Uploader {
 public:
  Uploader(DType precision, cudaStream_t stream, std::function<void()> poll);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;
  ~Uploader();

  void pack(const TensorView& tensor, RowOrder order, const PackedMatrix& matrix);
  void copy(void* to, std::span<const std::byte> bytes);

 private:
  static constexpr size_t kBufferBytes = 16 << 20;
  static constexpr int kMaxThreads = 8;  // enough to keep up with the bus

  struct Buffer {
    PinnedMemory memory = allocate_pinned(kBufferBytes);
    Event sent = make_event();
  };

  // Has `fill` write the next pinned buffer, and starts copying that to `to`.
  void send(void* to, size_t bytes, const std::function<void(std::byte*)>& fill);
  // Sends a tensor to `landing_` without its gaps, and returns the view of it there.
  TensorView send_tensor(const TensorView& tensor);

  DType precision_;
  cudaStream_t stream_;
  std::function<void()> poll_;
  ThreadPool threads_;
  std::array<Buffer, 2> buffers_;
  DeviceMemory landing_ = allocate_device(kBufferBytes);
  size_t sends_ = 0;
};

}  // namespace warpfuse::cuda
