// The single operations on a GPU. Its methods take what the functions of ops.cpp do.
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/ops.h"
#include "cuda/ops/gpu.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

using ops::Gpu;
using ops::GpuWeights;

void bind_gpu_kernels(py::class_<Gpu>& type) {
  using ops::Heads;
  using ops::Target;
  using Rows = const TensorView&;
  type.def(
          "softmax", [](const Gpu& gpu, Rows x, Rows y) { gpu.softmax(x, Target::over(y)); },
          Released())
      .def(
          "normalize",
          [](const Gpu& gpu, const Norm& norm, Rows x, Rows y) {
            gpu.normalize(norm, x, Target::over(y));
          },
          Released())
      .def(
          "gelu",
          [](const Gpu& gpu, Activation form, Rows x, Rows y) {
            gpu.activate(form, x, Target::over(y));
          },
          Released())
      .def("linear",
           py::overload_cast<const ops::LinearCall&, const GpuWeights&>(&Gpu::linear, py::const_),
           Released())
      .def("linear", py::overload_cast<const ops::LinearCall&, Rows>(&Gpu::linear, py::const_),
           Released())
      .def("attention", &Gpu::attention, Released())
      .def(
          "attention_backward",
          [](const Gpu& gpu, const ops::AttentionCall& call, const Heads& grad, const Heads& dq,
             const Heads& dk, const Heads& dv,
             const Heads& deltas) { gpu.attention_backward(call, {grad, dq, dk, dv}, deltas); },
          Released());
}

void copy_memory(const Gpu& gpu, uintptr_t to, uintptr_t from, size_t bytes) {
  gpu.copy(pointer_to<std::byte>(to), pointer_to<std::byte>(from), bytes);
}

std::unique_ptr<GpuWeights> upload_weights(const Gpu& gpu, const ops::Weights& weights) {
  return on_cpu([&](const ops::Cpu& cpu) { return gpu.upload(cpu, weights); });
}

ops::Weights download_weights(const Gpu& gpu, const GpuWeights& weights) {
  return on_cpu([&](const ops::Cpu& cpu) { return gpu.download(cpu, weights); });
}

void read_gpu_rows(const Gpu& gpu, const GpuWeights& weights, uintptr_t rows, size_t count,
                   uintptr_t to) {
  gpu.read_rows(weights, {pointer_to<int64_t>(rows), count}, pointer_to<float>(to));
}

std::array<double, 4> time_gpu_stages(const Gpu& gpu, const TensorView& x,
                                      const std::vector<const GpuWeights*>& copies) {
  const auto [fused, norm, linear, activation] = gpu.time_stages(x, copies);
  return {fused, norm, linear, activation};
}

}  // namespace

void bind_gpu_ops(py::module_& module) {
  py::class_<GpuWeights>(module, "GpuWeights").def_property_readonly("nbytes", &GpuWeights::bytes);
  py::class_<Gpu> type(module, "Gpu");
  type.def(py::init([](int index, uintptr_t stream, bool waits) {
        const WithoutGil released;
        return ops::open_gpu(index, stream, waits);
      }))
      .def("copy", copy_memory, Released())
      .def("upload", upload_weights)
      .def("download", download_weights)
      .def("read_rows", read_gpu_rows, Released())
      .def("time_stages", time_gpu_stages, Released());
  bind_gpu_kernels(type);
}

}  // namespace warpfuse
