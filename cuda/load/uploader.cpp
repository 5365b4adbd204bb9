#include "cuda/load/uploader.h"

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "core/error.h"
#include "cuda/load/pack.h"

namespace warpfuse::cuda {

Uploader::Uploader(DType precision, cudaStream_t stream, std::function<void()> poll)
    : precision_(precision),
      stream_(stream),
      poll_(std::move(poll)),
      threads_(std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kMaxThreads)) {}

Uploader::~Uploader() { cudaStreamSynchronize(stream_); }

void Uploader::pack(const TensorView& tensor, RowOrder order, const PackedMatrix& matrix) {
  const auto rows_at_once =
      static_cast<int64_t>(kBufferBytes / (tensor.columns * size_of(tensor.dtype)));
  if (rows_at_once == 0) {
    fail<ModelError>("a matrix of ", tensor.columns,
                     " inputs is too wide for the GPU. Use the device \"cpu\"");
  }
  for (int64_t first = 0; first < tensor.rows; first += rows_at_once) {
    const TensorView rows = tensor.slice_rows(first, std::min(rows_at_once, tensor.rows - first));
    launch_pack(precision_, {send_tensor(rows), static_cast<int>(first), order, matrix}, stream_);
  }
}

void Uploader::copy(void* to, std::span<const std::byte> bytes) {
  for (size_t done = 0; done < bytes.size(); done += kBufferBytes) {
    const auto piece = bytes.subspan(done, std::min(kBufferBytes, bytes.size() - done));
    send(static_cast<std::byte*>(to) + done, piece.size(),
         [&](std::byte* buffer) { std::ranges::copy(piece, buffer); });
  }
}

void Uploader::send(void* to, size_t bytes, const std::function<void(std::byte*)>& fill) {
  if (poll_) poll_();
  const Buffer& buffer = buffers_[sends_++ % buffers_.size()];
  check(cudaEventSynchronize(buffer.sent.get()), "copying the weights");
  fill(static_cast<std::byte*>(buffer.memory.get()));
  check(cudaMemcpyAsync(to, buffer.memory.get(), bytes, cudaMemcpyHostToDevice, stream_),
        "copying the weights");
  check(cudaEventRecord(buffer.sent.get(), stream_), "copying the weights");
}

TensorView Uploader::send_tensor(const TensorView& tensor) {
  const bool by_column = tensor.column_stride != 1;
  const TensorView lines = by_column ? tensor.transposed() : tensor;
  const size_t line_bytes = lines.columns * size_of(lines.dtype);
  send(landing_.get(), lines.rows * line_bytes, [&](std::byte* buffer) {
    const int tasks = threads_.threads();
    threads_.parallel_for(tasks, [&](int task) {
      const int64_t end = lines.rows * (task + 1) / tasks;
      for (int64_t line = lines.rows * task / tasks; line < end; ++line) {
        std::memcpy(buffer + line * line_bytes, lines.address(line, 0), line_bytes);
      }
    });
  });
  const TensorView landed{lines.dtype, static_cast<const std::byte*>(landing_.get()), lines.rows,
                          lines.columns, lines.columns};
  return by_column ? landed.transposed() : landed;
}

}  // namespace warpfuse::cuda
