#include <algorithm>

#include "cpu/product_tasks.h"
#include "ops/ops.h"
#include "ops/weights.h"

namespace warpfuse::ops {
namespace {

using cpu::kMaxTileRows;
using cpu::kPanelRows;
using cpu::PackedMatrix;

// A task's results wait in FP32, and must stay in a core's L2 cache too.
constexpr int kMostPanelsPerTask = 8;

// Each pass packs plain weights again. For more passes, a packed copy of them all is quicker.
constexpr int kMostRepackedRows = 2 * cpu::kProductRows;

// Some rows of x on their way through a matrix. Only their operands are ever stored.
class LinearPass {
 public:
  // Needs only the shape and the format of the matrix.
  LinearPass(const Cpu& cpu, const LinearCall& call, const PackedMatrix& matrix)
      : cpu_(cpu),
        call_(call),
        norm_(cpu, call.norm),
        bias_(round_up(matrix.rows, kPanelRows)),
        operands_(cpu::operand_bytes(rows_from(0), matrix.columns)),
        product_{.matrix = matrix,
                 .exact = call.x.dtype == DType::kF32,
                 .operands = operands_.data(),
                 .epilogue = call.activation ? Epilogue::kActivate : Epilogue::kStore,
                 .activation = call.activation.value_or(Activation{})} {
    if (call.bias) cpu.read(call.bias, 0, bias_.data());
  }

  // Calls task(first panel, count), which is to pass those panels to multiply().
  template <class Task>
  void run(const Task& task) {
    const int panels = product_.matrix.panels();
    const int step =
        std::min(cpu::panels_per_task(product_.matrix, cpu_.pool.threads()), kMostPanelsPerTask);
    for (first_row_ = 0; first_row_ < call_.x.rows; first_row_ += product_.rows) {
      product_.rows = rows_from(first_row_);
      cpu_.pool.parallel_for(ceil_div(product_.rows, kMaxTileRows),
                             [&](int tile) { prepare(tile); });
      cpu_.pool.parallel_for(ceil_div(panels, step), [&](int index) {
        task(index * step, std::min(step, panels - index * step));
      });
    }
  }

  void multiply(int first_panel, const PackedMatrix& panels) const {
    const int first_output = first_panel * kPanelRows;
    const size_t width = round_up(panels.rows, kPanelRows);
    const Buffer<float> results(product_.rows * width);
    cpu::Product product = product_;
    product.matrix = panels;
    product.bias = &bias_[first_output];
    product.y = {results.data(), width};
    cpu_.kernels.multiply(product, {0, panels.panels()});
    for (int row = 0; row < product.rows; ++row) {
      cpu_.kernels.narrow_row(call_.y.dtype, product.y[row],
                              call_.y.address(first_row_ + row, first_output), panels.rows);
    }
  }

 private:
  int rows_from(int64_t first) const {
    return static_cast<int>(std::min<int64_t>(call_.x.rows - first, cpu::kProductRows));
  }

  void prepare(int tile) const {
    const int size = product_.matrix.columns;
    const Buffer<float> inputs(size);
    const int end = std::min((tile + 1) * kMaxTileRows, product_.rows);
    for (int row = tile * kMaxTileRows; row < end; ++row) {
      cpu_.read(call_.x, first_row_ + row, inputs.data());
      if (call_.norm.kind != NormKind::kNone) {
        cpu_.kernels.normalize(norm_.get(), inputs.data(), inputs.data(), size);
      }
      cpu_.kernels.prepare(product_, row, inputs.data());
    }
  }

  const Cpu& cpu_;
  const LinearCall& call_;
  const WideNorm norm_;
  std::vector<float> bias_;
  const Buffer<std::byte> operands_;
  cpu::Product product_;
  int64_t first_row_ = 0;
};

}  // namespace

void linear(const Cpu& cpu, const LinearCall& call, const PackedMatrix& weights) {
  LinearPass pass(cpu, call, weights);
  pass.run([&](int first, int count) { pass.multiply(first, weights.slice_panels(first, count)); });
}

void linear(const Cpu& cpu, const LinearCall& call, const TensorView& weights) {
  if (call.x.rows > kMostRepackedRows) {
    return linear(cpu, call, Weights(cpu, weights, weights.dtype).matrix());
  }
  const PackedMatrix shape{weights.dtype, static_cast<int>(weights.rows),
                           static_cast<int>(weights.columns)};
  LinearPass pass(cpu, call, shape);
  pass.run([&](int first, int count) {
    PackedMatrix panels = shape;
    panels.rows = std::min(count * kPanelRows, shape.rows - first * kPanelRows);
    const Buffer<std::byte> memory(panels.bytes());
    panels.data = memory.data();
    const Matrix source = weights.slice_rows(int64_t{first} * kPanelRows, panels.rows);
    for (int panel = 0; panel < count; ++panel) panels.fill_panel(panel, source);
    pass.multiply(first, panels);
  });
}

}  // namespace warpfuse::ops
