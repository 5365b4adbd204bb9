#include "cuda/runtime/uploader.h"

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "core/error.h"

namespace warpfuse::cuda {

Uploader::Uploader(DType dtype, cudaStream_t stream, std::function<void()> poll)
    : dtype_(dtype),
      stream_(stream),
      poll_(std::move(poll)),
      threads_(std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kMaxThreads)) {}

Uploader::~Uploader() { cudaStreamSynchronize(stream_); }

void Uploader::pack(std::span<const Part> parts, const Encoding& encoding) {
  const int columns = parts.front().rows.columns();
  if (columns > kMaxColumns) {
    fail<ModelError>("a matrix of ", columns,
                     " inputs is too wide for the GPU. Use the device \"cpu\"");
  }
  const auto is_kept = [&](const Part& part) { return encoding.keeps(part.rows); };
  const bool quantizes = encoding.format.quantized() && !std::ranges::all_of(parts, is_kept);
  const ColumnWeights weights =
      quantizes ? send_column_weights(encoding, columns) : ColumnWeights{};
  for (const Part& part : parts) pack(part, encoding, weights);
}

void Uploader::pack(const Part& part, const Encoding& encoding, ColumnWeights weights) {
  const auto& [all_rows, order, matrix] = part;
  const int columns = all_rows.columns();
  const bool keeps_codes = encoding.keeps(all_rows);

  // Codes and their scales take less than two bytes a weight. Dequantised, they take four.
  const size_t element_bytes =
      keeps_codes ? 2 : size_of(all_rows.floats() ? all_rows.floats().dtype : DType::kF32);
  const int rows_at_once = static_cast<int>(kBufferBytes / (round_up(columns, 4) * element_bytes));
  for (int first = 0; first < all_rows.rows(); first += rows_at_once) {
    const Matrix rows = all_rows.slice_rows(first, std::min(rows_at_once, all_rows.rows() - first));
    const PackTarget target{first, order, matrix, encoding.format};
    if (keeps_codes) {
      pack_codes(send_codes(rows), rows.rows(), columns, target, stream_);
      continue;
    }
    const TensorView floats = rows.floats() ? send_tensor(rows.floats()) : send_dequantized(rows);
    if (encoding.format.quantized()) {
      quantize_and_pack(floats, weights, target, stream_);
    } else {
      pack_floats(floats, dtype_, target, stream_);
    }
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

void Uploader::share(int total, const std::function<void(int, int)>& visit) {
  const int each = ceil_div(total, threads_.threads());
  threads_.parallel_for(ceil_div(total, each),
                        [&](int task) { visit(task * each, std::min(each, total - task * each)); });
}

TensorView Uploader::send_tensor(const TensorView& rows) {
  const bool by_column = rows.column_stride != 1;
  const TensorView lines = by_column ? rows.transposed() : rows;
  const size_t line_bytes = lines.columns * size_of(lines.dtype);
  send(landing_.get(), lines.rows * line_bytes, [&](std::byte* buffer) {
    share(static_cast<int>(lines.rows), [&](int first, int count) {
      for (int line = first; line < first + count; ++line) {
        std::memcpy(buffer + line * line_bytes, lines.address(line, 0), line_bytes);
      }
    });
  });
  const TensorView landed{lines.dtype, static_cast<const std::byte*>(landing_.get()), lines.rows,
                          lines.columns, lines.columns};
  return by_column ? landed.transposed() : landed;
}

TensorView Uploader::send_dequantized(const Matrix& rows) {
  const int64_t columns = rows.columns();
  send(landing_.get(), rows.rows() * columns * sizeof(float), [&](std::byte* buffer) {
    share(rows.rows(), [&](int first, int count) {
      rows.slice_rows(first, count).read_floats(reinterpret_cast<float*>(buffer) + first * columns);
    });
  });
  return TensorView::of_floats(landing_.get(), rows.rows(), columns);
}

CodedRows Uploader::send_codes(const Matrix& rows) {
  const WeightFormat format = rows.format();
  const size_t count = rows.rows();
  const size_t scale_bytes = count * format.groups(rows.columns()) * sizeof(GroupScale);
  const size_t subscales_offset = scale_bytes + count * rows.columns();
  const auto view = [&](void* buffer, int first) {
    auto* bytes = static_cast<uint8_t*>(buffer);
    const CodedRows all{bytes + scale_bytes, static_cast<GroupScale*>(buffer),
                        bytes + subscales_offset};
    return all.from(first, format, rows.columns());
  };
  const size_t size = subscales_offset + count * format.subscales(rows.columns());
  send(landing_.get(), size, [&](std::byte* buffer) {
    share(rows.rows(), [&](int first, int some) {
      rows.slice_rows(first, some).read_codes(view(buffer, first));
    });
  });
  return view(landing_.get(), 0);
}

ColumnWeights Uploader::send_column_weights(const Encoding& encoding, int columns) {
  auto* next = static_cast<std::byte*>(column_weights_.get());
  const auto place = [&]<class Value>(const std::vector<Value>& values) -> const Value* {
    if (values.empty()) return nullptr;
    copy(next, std::as_bytes(std::span(values)));
    return reinterpret_cast<Value*>(std::exchange(next, next + kMaxColumns * sizeof(Value)));
  };
  return {place(encoding.padded(encoding.column_scales, columns)),
          place(encoding.padded(encoding.importance, columns)), place(encoding.input_order)};
}

}  // namespace warpfuse::cuda
