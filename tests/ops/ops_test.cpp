// Each instruction set against the plain kernels, on arrays that end where their memory ends.
// tests/python/test_ops*.py compare with PyTorch.
#include "ops/ops.h"

#include "ops/weights.h"
#include "tests/cpu/kernel_test.h"

namespace warpfuse::ops {
namespace {

using testing::NanSensitiveFloatNear;
using testing::Pointwise;

constexpr DType kTypes[] = {DType::kF32, DType::kF16, DType::kBF16};

class Array {
 public:
  Array(DType dtype, std::array<int, 4> shape, float spread = 1, int seed = 0)
      : dtype_(dtype), shape_(shape), bytes_(count() * size_of(dtype)) {
    std::vector<float> values = cpu::normal_values(count() + seed);
    for (float& value : values) value *= spread;
    cpu::kReferenceKernels.narrow_row(dtype, values.data(), bytes_.data(), count());
  }
  Array(DType dtype, int rows, int columns, float spread = 1)
      : Array(dtype, {1, 1, rows, columns}, spread) {}

  TensorView view() const { return {dtype_, bytes_.data(), shape_[2], shape_[3], shape_[3]}; }
  Target target() { return {dtype_, bytes_.data(), shape_[3]}; }
  Heads heads() {
    const int64_t head = int64_t{shape_[2]} * shape_[3];
    return {dtype_, bytes_.data(), shape_, {shape_[1] * head, head, shape_[3]}};
  }

  std::vector<float> values() const {
    std::vector<float> all(count());
    cpu::kReferenceKernels.widen_row(dtype_, bytes_.data(), all.data(), count());
    return all;
  }

 private:
  int count() const { return shape_[0] * shape_[1] * shape_[2] * shape_[3]; }

  DType dtype_;
  std::array<int, 4> shape_;
  std::vector<std::byte> bytes_;
};

class Ops : public cpu::KernelTest {
 protected:
  // run(cpu) gives arrays. They may differ by a rounding of the largest value.
  template <class Run>
  void expect_as_reference(DType dtype, const Run& run) {
    const float precision = dtype == DType::kF32   ? 1e-5F
                            : dtype == DType::kF16 ? 0x1p-10F
                                                   : 0x1p-7F;
    const std::vector<Array> expected = run(Cpu{cpu::kReferenceKernels, pool_});
    const std::vector<Array> actual = run(Cpu{kernels(), pool_});
    for (size_t index = 0; index < expected.size(); ++index) {
      const std::vector<float> values = expected[index].values();
      float largest = 0;
      for (const float value : values) largest = std::max(largest, std::abs(value));
      EXPECT_THAT(actual[index].values(),
                  Pointwise(NanSensitiveFloatNear(precision * largest), values))
          << warpfuse::name_of(dtype) << ", result " << index;
    }
  }

  ThreadPool pool_{3};
};

TEST_P(Ops, TransformRowsOfAnyLength) {
  for (const DType dtype : kTypes) {
    for (const int size : {1, 15, 131}) {
      const Array x(dtype, 3, size, 4);
      const Array gain(dtype, 1, size);
      expect_as_reference(dtype, [&](const Cpu& cpu) {
        std::vector<Array> y(4, x);
        softmax(cpu, x.view(), y[0].target());
        normalize(cpu, {NormKind::kLayer, 1e-5F, gain.view(), gain.view()}, x.view(),
                  y[1].target());
        activate(cpu, Activation::kGeluTanh, y[2].view(), y[2].target());
        activate(cpu, Activation::kGeluErf, x.view(), y[3].target());
        return y;
      });
    }
  }
}

TEST_P(Ops, MultiplyByPlainAndPackedWeights) {
  for (const DType dtype : kTypes) {
    const Array x(dtype, 13, 133);
    const Array w(dtype, 37, 133);
    const Array by_columns(dtype, 133, 37);
    const Array gain(dtype, 1, 133);
    const Array bias(dtype, 1, 37);
    expect_as_reference(dtype, [&](const Cpu& cpu) {
      std::vector<Array> y(5, Array(dtype, 13, 37));
      const auto call = [&](int index) {
        return LinearCall{x.view(),
                          y[index].target(),
                          {NormKind::kRms, 1e-6F, gain.view()},
                          bias.view(),
                          Activation::kGeluTanh};
      };
      linear(cpu, call(0), w.view());
      linear(cpu, call(1), by_columns.view().transposed());
      int index = 2;
      for (const Quantization how : {Quantization{QuantType::kInt8, Granularity::kChannel},
                                     Quantization{QuantType::kFp8, Granularity::kTensor},
                                     Quantization{QuantType::kInt4, Granularity::kGroup, 32}}) {
        linear(cpu, call(index++), Weights::quantized(cpu, w.view(), how).matrix());
      }
      return y;
    });
  }
}

TEST_P(Ops, AttendForwardsAndBackwards) {
  struct Case {
    DType dtype;
    int queries, keys, size;
    bool causal;
  };
  for (const Case& each : {Case{DType::kF32, 14, 131, 5, true}, Case{DType::kF16, 131, 14, 7, true},
                           Case{DType::kBF16, 3, 17, 128, false}}) {
    const std::array shape{1, 2, each.queries, each.size};
    const std::array kv_shape{1, 1, each.keys, each.size};
    Array q(each.dtype, shape, 1, 1), grad(each.dtype, shape, 1, 2), o = q;
    Array k(each.dtype, kv_shape, 1, 3), v(each.dtype, kv_shape, 1, 4);
    Array lse(DType::kF32, {1, 2, each.queries, 1});
    const AttentionCall call{q.heads(),   k.heads(), v.heads(),  o.heads(),
                             lse.heads(), 0.2F,      each.causal};
    expect_as_reference(each.dtype, [&](const Cpu& cpu) {
      attention(cpu, call);
      return std::vector{o};
    });
    expect_as_reference(each.dtype, [&](const Cpu& cpu) {
      std::vector d{q, k, v};
      attention_backward(cpu, call, {grad.heads(), d[0].heads(), d[1].heads(), d[2].heads()});
      return d;
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, Ops, Ops::names(), Ops::label);

}  // namespace
}  // namespace warpfuse::ops
