#include "cuda/ops/device_matrix.h"

#include <numeric>
#include <vector>

#include "cuda/ops/kernels.h"
#include "cuda/runtime/pack.h"

namespace warpfuse::cuda {
namespace {

// A matrix in no kernel's layout, as it crosses the bus: floats, or scales and then codes.
class Transfer {
 public:
  Transfer(const OpsContext& context, const DeviceMatrix& matrix)
      : context_(context), matrix_(matrix), host_(bytes()), device_(context.allocate(bytes())) {}

  std::byte* host() const { return host_.data(); }
  std::byte* device() const { return device_.get(); }
  void upload() const { context_.copy(device(), host(), bytes()); }
  void download() const { context_.copy(host(), device(), bytes()); }

  TensorView floats(const std::byte* memory) const {
    return TensorView::of_floats(memory, matrix_.outputs, matrix_.inputs);
  }
  CodedRows codes(std::byte* memory) const {
    return {reinterpret_cast<uint8_t*>(memory + scale_bytes()),
            reinterpret_cast<GroupScale*>(memory)};
  }

 private:
  size_t scale_bytes() const {
    return sizeof(GroupScale) * matrix_.outputs * matrix_.format.groups(matrix_.inputs);
  }
  size_t bytes() const {
    const size_t weights = static_cast<size_t>(matrix_.outputs) * matrix_.inputs;
    return matrix_.format.quantized() ? scale_bytes() + weights : sizeof(float) * weights;
  }

  const OpsContext& context_;
  const DeviceMatrix& matrix_;
  ops::Buffer<std::byte> host_;
  Temporary device_;
};

PackTarget cleared(const OpsContext& context, DeviceMatrix& matrix, void* memory) {
  matrix.packed.data = memory;
  check(cudaMemsetAsync(memory, 0, matrix.bytes(), context.stream), "packing the weights");
  return {0, {}, matrix.packed, matrix.format};
}

}  // namespace

DeviceMatrix DeviceMatrix::of(int outputs, int inputs, DType dtype, WeightFormat format) {
  const PackedMatrix packed{nullptr, round_up(outputs, kBlockColumns) / kBlockRows,
                            ceil_div(inputs, kBlockColumns),
                            TileLayout::of(format, size_of(dtype))};
  return {packed, outputs, inputs, dtype, format};
}

void DeviceMatrix::fill(const OpsContext& context, void* memory, const TensorView& values) {
  pack_floats(values, dtype, cleared(context, *this, memory), context.stream);
}

void DeviceMatrix::fill(const OpsContext& context, void* memory, CodedRows codes) {
  pack_codes(codes, outputs, inputs, cleared(context, *this, memory), context.stream);
}

ResidentMatrix::ResidentMatrix(const OpsContext& context, const ops::Cpu& cpu,
                               const ops::Weights& weights)
    : index_(context.index),
      matrix_(DeviceMatrix::of(weights.matrix().rows, weights.matrix().columns,
                               weights.matrix().dtype, weights.matrix().format)) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes()), "reserving memory for the weights");
  memory_.reset(memory);
  const Transfer transfer(context, matrix_);
  if (matrix_.format.quantized()) {
    weights.read_codes(cpu, transfer.codes(transfer.host()));
    transfer.upload();
    matrix_.fill(context, memory, transfer.codes(transfer.device()));
  } else {
    std::vector<int64_t> rows(matrix_.outputs);
    std::iota(rows.begin(), rows.end(), 0);
    weights.read_rows(cpu, rows, reinterpret_cast<float*>(transfer.host()));
    transfer.upload();
    matrix_.fill(context, memory, transfer.floats(transfer.device()));
  }
  // From now on any stream may use it.
  check(cudaStreamSynchronize(context.stream), "packing the weights");
}

// The garbage collector may get here in the middle of a capture.
ResidentMatrix::~ResidentMatrix() {
  const DeviceScope scope(index_);
  const BesideCapture beside;
  memory_.reset();
}

ops::Weights ResidentMatrix::download(const OpsContext& context, const ops::Cpu& cpu) const {
  const Transfer transfer(context, matrix_);
  if (matrix_.format.quantized()) {
    launch_read_codes(context, matrix_, transfer.codes(transfer.device()));
    transfer.download();
    return ops::Weights::from_codes(cpu, {matrix_.outputs, matrix_.inputs, matrix_.format},
                                    transfer.codes(transfer.host()));
  }
  launch_read_rows(context, matrix_, nullptr, matrix_.outputs,
                   reinterpret_cast<float*>(transfer.device()));
  transfer.download();
  return {cpu, transfer.floats(transfer.host()), matrix_.dtype};
}

}  // namespace warpfuse::cuda
