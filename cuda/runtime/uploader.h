// Streams weights to the GPU through two pinned buffers: the host fills one from the mapped files
// while the GPU copies and packs the other.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "core/tensor.h"
#include "core/thread_pool.h"
#include "cuda/common/handles.h"
#include "cuda/runtime/pack.h"
#include "quant/encoding.h"

namespace warpfuse::cuda {

class Uploader {
 public:
  Uploader(DType dtype, cudaStream_t stream, std::function<void()> poll);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;
  ~Uploader();

  struct Part {
    Matrix rows;
    RowOrder order;
    PackedMatrix matrix;
  };

  // The parts have the same columns.
  void pack(std::span<const Part> parts, const Encoding& encoding);
  void copy(void* to, std::span<const std::byte> bytes);

 private:
  static constexpr size_t kBufferBytes = 16 << 20;
  static constexpr int kMaxColumns = 1 << 18;
  static constexpr int kMaxThreads = 8;  // enough to keep up with the bus

  struct Buffer {
    PinnedMemory memory = allocate_pinned(kBufferBytes);
    Event sent = make_event();
  };

  void pack(const Part& part, const Encoding& encoding, ColumnWeights weights);

  // Has `fill` write the next pinned buffer, and starts copying that to `to`.
  void send(void* to, size_t bytes, const std::function<void(std::byte*)>& fill);
  // Has the threads call `visit(first, count)` on equal shares of `total` rows.
  void share(int total, const std::function<void(int, int)>& visit);

  // These send rows to `landing_`, without gaps, and return the view of them there.
  TensorView send_tensor(const TensorView& rows);
  TensorView send_dequantized(const Matrix& rows);
  CodedRows send_codes(const Matrix& rows);

  ColumnWeights send_column_weights(const Encoding& encoding, int columns);

  DType dtype_;
  cudaStream_t stream_;
  std::function<void()> poll_;
  ThreadPool threads_;
  std::array<Buffer, 2> buffers_;
  DeviceMemory landing_ = allocate_device(kBufferBytes);
  DeviceMemory column_weights_ = allocate_device(3 * sizeof(float) * kMaxColumns);
  size_t sends_ = 0;
};

}  // namespace warpfuse::cuda
