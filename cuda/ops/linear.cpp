// Which kernel a LinearCall takes, and the copies that it needs.
#include <algorithm>

#include "cuda/gemm/gemm.h"
#include "cuda/ops/kernels.h"

namespace warpfuse::cuda {
namespace {

constexpr int kFewRows = 64;
constexpr int kFewFp32Rows = 16;
constexpr int64_t kGemmRows = 8192;              // of one launch, which bounds the scratch
constexpr int64_t kDequantizedBytes = 64 << 20;  // of weights in FP32 at a time

bool is_fused(const ops::LinearCall& call) { return call.norm || call.activation; }

ops::Heads as_heads(const TensorView& rows) {
  return {rows.dtype,
          const_cast<std::byte*>(rows.data),
          {1, 1, static_cast<int>(rows.rows), static_cast<int>(rows.columns)},
          {0, 0, rows.row_stride}};
}

bool has_whole_blocks(const void* data, int64_t columns, int64_t row_stride) {
  return columns % kBlockColumns == 0 && row_stride == columns &&
         reinterpret_cast<uintptr_t>(data) % 16 == 0;
}

// A copy would be a launch of its own.
bool suits_fused_gemm(const OpsContext& context, const ops::LinearCall& call, int outputs) {
  const TensorView& gain = call.norm.gain;
  return context.sm90 && call.x.rows > kFewRows && call.norm &&
         call.activation == Activation::kGeluTanh && !call.bias &&
         has_whole_blocks(call.x.data, call.x.columns, call.x.row_stride) &&
         has_whole_blocks(gain.data, gain.columns, gain.columns) &&
         has_whole_blocks(call.y.data, outputs, call.y.row_stride);
}

void run_fused_gemm(const OpsContext& context, const ops::LinearCall& call,
                    const DeviceMatrix& matrix) {
  const Temporary normed = context.allocate(call.x.rows * call.x.columns * size_of(call.x.dtype));
  launch_sm90_fused_gemm(
      {context, call.x.dtype},
      {.matrix = matrix.packed,
       .epilogue = Epilogue::kStoreOperand,
       .input = normed.get(),
       .output = call.y.data},
      {call.x.data, normed.get(), call.norm.gain.data, call.norm.gain.dtype, call.norm.epsilon},
      static_cast<int>(call.x.rows));
}

// Rows of whole blocks and without gaps, as the engine's GEMMs take them. They are the caller's own
// where those are like that already.
class PaddedRows {
 public:
  PaddedRows(const OpsContext& context, const TensorView& given, DType dtype)
      : context_(context), given_(given), padded_(given) {
    if (!given) return;
    padded_.dtype = dtype;
    padded_.columns = padded_.row_stride = round_up<int64_t>(given.columns, kBlockColumns);
    if (given.dtype == dtype && has_whole_blocks(given.data, given.columns, given.row_stride))
      return;
    copy_ = context.allocate(given.rows * padded_.columns * size_of(dtype));
    padded_.data = copy_.get();
  }

  void* data() const { return const_cast<std::byte*>(padded_.data); }

  void copy_in() const {
    if (copy_) launch_copy(context_, as_heads(given_), as_heads(padded_));
  }
  void copy_out() const {
    if (copy_) launch_copy(context_, as_heads(padded_), as_heads(given_));
  }

 private:
  const OpsContext& context_;
  TensorView given_, padded_;
  Temporary copy_;
};

void run_gemm(const OpsContext& context, const ops::LinearCall& call, const DeviceMatrix& matrix) {
  const PassContext prefill{context, call.x.dtype};
  context.sm90 ? prepare_sm90_gemm(prefill) : prepare_sm80_gemm(prefill, matrix.packed);
  const PaddedRows bias(context, call.bias, DType::kF32);
  bias.copy_in();
  for (int64_t first = 0; first < call.x.rows; first += kGemmRows) {
    const int count = static_cast<int>(std::min(call.x.rows - first, kGemmRows));
    const PaddedRows x(context, call.x.slice_rows(first, count), call.x.dtype);
    const PaddedRows y(
        context, {call.y.dtype, call.y.address(first), count, matrix.outputs, call.y.row_stride},
        context.sm90 ? call.y.dtype : DType::kF32);
    PassOp op{{.kind = OpKind::kLinear}};
    op.linear = {.matrix = matrix.packed,
                 .bias = static_cast<const float2*>(bias.data()),
                 .epilogue = context.sm90 ? Epilogue::kStoreOperand : Epilogue::kStore,
                 .input = x.data(),
                 .output = y.data()};
    x.copy_in();
    if (context.sm90) {
      launch_sm90_gemm(prefill, op, {.row_count = count});
    } else {
      launch_sm80_gemm(prefill, op.linear, {.row_count = count});
    }
    y.copy_out();
  }
}

void run_dequantized(const OpsContext& context, const ops::LinearCall& call,
                     const DeviceMatrix& matrix) {
  const int64_t row_bytes = int64_t{sizeof(float)} * matrix.inputs;
  const int at_once =
      round_up(static_cast<int>(ceil_div(kDequantizedBytes, row_bytes)), kBlockRows);
  const Temporary values = context.allocate(std::min(at_once, matrix.outputs) * row_bytes);
  for (int first = 0; first < matrix.outputs; first += at_once) {
    const int count = std::min(at_once, matrix.outputs - first);
    DeviceMatrix rest = matrix;
    rest.packed.data = matrix.packed.tile(first / kBlockRows);
    launch_read_rows(context, rest, nullptr, count, reinterpret_cast<float*>(values.get()));
    ops::LinearCall part = call;
    part.y.data = call.y.address(0, first);
    if (call.bias) part.bias = call.bias.slice_columns(first, count);
    run_matmul(context, part, TensorView::of_floats(values.get(), count, matrix.inputs));
  }
}

}  // namespace

void run_linear(const OpsContext& context, const ops::LinearCall& call,
                const DeviceMatrix& matrix) {
  context.expect_products_in(call.x.dtype);
  if (call.x.rows == 0) return;
  const bool fp32 = call.x.dtype == DType::kF32;
  if (!fp32 && suits_fused_gemm(context, call, matrix.outputs))
    return run_fused_gemm(context, call, matrix);
  if (is_fused(call) || call.x.rows <= (fp32 ? kFewFp32Rows : kFewRows))
    return (fp32 ? launch_fused_fp32 : launch_few_rows)(context, call, matrix);
  (fp32 ? run_dequantized : run_gemm)(context, call, matrix);
}

void run_linear(const OpsContext& context, const ops::LinearCall& call, const TensorView& weights) {
  if (call.x.rows == 0) return;
  if (weights.dtype == DType::kF32 && !is_fused(call)) return run_matmul(context, call, weights);
  DeviceMatrix matrix = DeviceMatrix::of(static_cast<int>(weights.rows),
                                         static_cast<int>(weights.columns), weights.dtype, {});
  const Temporary memory = context.allocate(matrix.bytes());
  matrix.fill(context, memory.get(), weights);
  run_linear(context, call, matrix);
}

}  // namespace warpfuse::cuda
