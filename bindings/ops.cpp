// What python/warpfuse/ops/ calls. That checks the arrays, and keeps them alive during a call.
#include "ops/ops.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/ops.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

using ops::Cpu;
using ops::Heads;
using ops::Weights;
using OptionalView = std::optional<TensorView>;

void bind_arguments(py::module_& module) {
  py::enum_<DType>(module, "DType")
      .value("float32", DType::kF32)
      .value("float16", DType::kF16)
      .value("bfloat16", DType::kBF16);
  py::enum_<Activation>(module, "Gelu")
      .value("tanh", Activation::kGeluTanh)
      .value("none", Activation::kGeluErf);
  py::enum_<ops::Granularity>(module, "Granularity")
      .value("tensor", ops::Granularity::kTensor)
      .value("channel", ops::Granularity::kChannel)
      .value("group", ops::Granularity::kGroup);

  using Pair = std::array<int64_t, 2>;
  py::class_<TensorView>(module, "Rows")
      .def(py::init([](DType dtype, uintptr_t address, Pair shape, Pair strides) {
        return TensorView{dtype,     pointer_to<std::byte>(address), shape[0], shape[1], strides[0],
                          strides[1]};
      }))
      .def("transposed", &TensorView::transposed);
  py::class_<Heads>(module, "Heads")
      .def(py::init([](DType dtype, uintptr_t address, std::array<int, 4> shape,
                       std::array<int64_t, 3> strides) {
        return Heads{dtype, pointer_to<std::byte>(address), shape, strides};
      }));
  py::class_<Norm>(module, "Norm")
      .def(py::init([](bool centred, float epsilon, const TensorView& gain, OptionalView bias) {
        return Norm{centred ? NormKind::kLayer : NormKind::kRms, epsilon, gain,
                    bias.value_or(TensorView{})};
      }));
  py::class_<ops::LinearCall>(module, "LinearCall")
      .def(py::init([](const TensorView& x, const TensorView& y, OptionalView bias,
                       std::optional<Norm> norm, std::optional<Activation> gelu) {
             return ops::LinearCall{x, ops::Target::over(y), norm.value_or(Norm{}),
                                    bias.value_or(TensorView{}), gelu};
           }),
           py::arg("x"), py::arg("y"), py::kw_only(), py::arg("bias") = py::none(),
           py::arg("norm") = py::none(), py::arg("gelu") = py::none());
  py::class_<ops::AttentionCall>(module, "AttentionCall")
      .def(py::init<Heads, Heads, Heads, Heads, Heads, float, bool>());
}

CodedRows coded_rows_at(uintptr_t codes, uintptr_t scales) {
  return {pointer_to<uint8_t>(codes), pointer_to<GroupScale>(scales)};
}

Weights pack_plain(const TensorView& values, DType dtype) {
  return on_cpu([&](const Cpu& cpu) { return Weights::plain(cpu, values, dtype); });
}

Weights pack_quantized(const TensorView& values, std::string_view format,
                       ops::Granularity granularity, int group_size) {
  const ops::Quantization how{quant_type_named(format).value(), granularity, group_size};
  return on_cpu([&](const Cpu& cpu) { return Weights::quantized(cpu, values, how); });
}

Weights pack_codes(int rows, int columns, std::string_view format, int group_size, uintptr_t codes,
                   uintptr_t scales) {
  const StoredCodes::Header header{rows, columns, {quant_type_named(format).value(), group_size}};
  return on_cpu([&](const Cpu& cpu) {
    return Weights::from_codes(cpu, header, coded_rows_at(codes, scales));
  });
}

void read_weight_rows(const Weights& weights, uintptr_t rows, size_t count, uintptr_t to) {
  on_cpu([&](const Cpu& cpu) {
    weights.read_rows(cpu, {pointer_to<int64_t>(rows), count}, pointer_to<float>(to));
  });
}

void read_weight_codes(const Weights& weights, uintptr_t codes, uintptr_t scales) {
  on_cpu([&](const Cpu& cpu) { weights.read_codes(cpu, coded_rows_at(codes, scales)); });
}

void bind_weights(py::module_& module) {
  py::class_<Weights>(module, "Weights")
      .def_static("plain", pack_plain)
      .def_static("quantized", pack_quantized)
      .def_static("from_codes", pack_codes)
      .def_property_readonly("nbytes", [](const Weights& w) { return w.matrix().bytes(); })
      .def("read_rows", read_weight_rows)
      .def("read_codes", read_weight_codes);
}

void run_linear(const ops::LinearCall& call,
                const std::variant<TensorView, const Weights*>& weights, bool reference) {
  const auto run = [&](const Cpu& cpu) {
    if (const auto* plain = std::get_if<TensorView>(&weights)) return linear(cpu, call, *plain);
    linear(cpu, call, std::get<const Weights*>(weights)->matrix());
  };
  on_cpu(run, reference);
}

void run_softmax(const TensorView& x, const TensorView& y) {
  on_cpu([&](const Cpu& cpu) { softmax(cpu, x, ops::Target::over(y)); });
}

void run_norm(const Norm& norm, const TensorView& x, const TensorView& y) {
  on_cpu([&](const Cpu& cpu) { normalize(cpu, norm, x, ops::Target::over(y)); });
}

void run_gelu(Activation form, const TensorView& x, const TensorView& y) {
  on_cpu([&](const Cpu& cpu) { activate(cpu, form, x, ops::Target::over(y)); });
}

void run_attention(const ops::AttentionCall& call) {
  on_cpu([&](const Cpu& cpu) { attention(cpu, call); });
}

void run_attention_backward(const ops::AttentionCall& call, const Heads& grad, const Heads& dq,
                            const Heads& dk, const Heads& dv) {
  on_cpu([&](const Cpu& cpu) { attention_backward(cpu, call, {grad, dq, dk, dv}); });
}

void set_op_threads(int threads) {
  const WithoutGil released;
  ops::SharedPool().set_threads(threads);
}

}  // namespace

void bind_ops(py::module_& module) {
  bind_arguments(module);
  bind_weights(module);
  module.def("linear", run_linear, py::arg("call"), py::arg("weights"),
             py::arg("reference") = false);
  module.def("softmax", run_softmax);
  module.def("normalize", run_norm);
  module.def("gelu", run_gelu);
  module.def("attention", run_attention);
  module.def("attention_backward", run_attention_backward);
  module.def("set_op_threads", set_op_threads);
}

}  // namespace warpfuse
