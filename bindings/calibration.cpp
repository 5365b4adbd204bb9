// What python/warpfuse/quantization/ needs of the engine. Arrays cross as Python's buffers.
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <optional>

#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "calibration/sublayer.h"
#include "model/fp16_range.h"
#include "model/row_norms.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

using calibration::ExpertSpec;
using calibration::LinearSpec;
using calibration::MixtureSpec;
using calibration::NamedTensor;
using calibration::SourceModel;
using calibration::Sublayer;
using calibration::SublayerSpec;

// Valid while the caller holds the array.
std::span<float> floats_of(const std::optional<py::buffer>& array) {
  if (!array) return {};
  const py::buffer_info buffer = array->request(/*writable=*/true);
  if (!buffer.item_type_is_equivalent_to<float>() ||
      PyBuffer_IsContiguous(buffer.view(), 'C') == 0) {
    throw py::type_error("expected a C-contiguous array of float32");
  }
  return {static_cast<float*>(buffer.ptr), static_cast<size_t>(buffer.size)};
}

std::span<float> floats_of(const py::buffer& array, int64_t size) {
  const std::span<float> values = floats_of(array);
  if (std::ssize(values) != size) throw py::value_error("the array has the wrong size");
  return values;
}

void read_rows(const NamedTensor& tensor, int first, int count, const py::buffer& to) {
  if (first < 0 || count < 0 || count > tensor.values.rows() - first) throw py::index_error();
  const std::span<float> values = floats_of(to, int64_t{count} * tensor.values.columns());
  const WithoutGil released;
  tensor.values.slice_rows(first, count).read_floats(values.data());
  tensor.files->check_unchanged();
}

void embed(const SourceModel& model, const std::vector<int32_t>& tokens, const py::buffer& to) {
  const int width = model.plan().dimensions.hidden_size;
  model.embed(model.plan().embed(), tokens, floats_of(to, std::ssize(tokens) * width).data(),
              width);
}

std::string_view half_type(const SourceModel& model, int threads) {
  const WithoutGil released;
  return name_of(safe_16_bit_dtype(model.checkpoint().spec, threads));
}

// As the fields of quantization.mixture.MixtureRule. A vector that is absent is empty.
py::dict rule_of(const MixtureSpec& spec) {
  using py::literals::operator""_a;
  const auto values = [](const TensorView& vector) {
    return vector ? read_vector(vector) : std::vector<float>{};
  };
  const auto norm = [&](const Norm& rms) { return std::pair(values(rms.gain), rms.epsilon); };
  const Mixture& mixture = *spec.mixture;
  return py::dict(
      "chosen"_a = mixture.rule.chosen, "renormalizes"_a = mixture.rule.renormalizes,
      "expert_scales"_a = values(mixture.rule.scales),
      "router_bias"_a = values(mixture.router.bias),
      "is_gelu"_a = spec.activation != Activation::kSilu, "swiglu_limit"_a = mixture.swiglu_limit,
      "router_norm"_a = norm(mixture.router_norm), "input_norm"_a = norm(mixture.norm),
      "shared_input_norm"_a = norm(spec.shared_input_norm),
      "routed_norm"_a = norm(mixture.routed_norm), "shared_norm"_a = norm(mixture.shared_norm),
      "post_norm"_a = norm(spec.post_norm.norm), "residual_scale"_a = spec.post_norm.scale);
}

void bind_source_model(py::module_& module) {
  py::class_<NamedTensor>(module, "NamedTensor")
      .def_readonly("name", &NamedTensor::name)
      .def_readonly("shape", &NamedTensor::shape)
      .def_readonly("offset", &NamedTensor::offset)
      .def("read_rows", read_rows);
  py::class_<LinearSpec>(module, "LinearSpec")
      .def_readonly("matrices", &LinearSpec::matrices)
      .def_readonly("kept", &LinearSpec::kept)
      .def_readonly("producers", &LinearSpec::producers);
  py::class_<SublayerSpec>(module, "SublayerSpec")
      .def_readonly("first", &SublayerSpec::first)
      .def_readonly("last", &SublayerSpec::last)
      .def_readonly("cache_of", &SublayerSpec::cache_of)
      .def_property_readonly("branch_gains", &SublayerSpec::branch_gains);
  py::class_<ExpertSpec>(module, "ExpertSpec")
      .def_readonly("matrices", &ExpertSpec::matrices)
      .def_readonly("biases", &ExpertSpec::biases);
  py::class_<MixtureSpec>(module, "MixtureSpec")
      .def_readonly("router", &MixtureSpec::router)
      .def_readonly("experts", &MixtureSpec::experts)
      .def_readonly("shared", &MixtureSpec::shared)
      .def("rule", rule_of);

  using Model = const SourceModel&;
  py::class_<SourceModel>(module, "SourceModel")
      .def(py::init<const std::filesystem::path&>())
      .def_property_readonly("vocab_size", [](Model m) { return m.plan().dimensions.vocab_size; })
      .def_property_readonly("hidden_size", [](Model m) { return m.plan().dimensions.hidden_size; })
      .def_property_readonly("positions", [](Model m) { return m.plan().dimensions.max_positions; })
      .def_property_readonly("sublayers", &SourceModel::sublayers)
      .def("half_type", half_type)
      .def("other_tensors", &SourceModel::other_tensors)
      .def("embed", embed);
}

auto load_sublayer(const SourceModel& model, int index, const py::buffer& first_weights,
                   const py::buffer& last_weights, int length, int threads) {
  const calibration::SublayerOptions options{floats_of(first_weights), floats_of(last_weights),
                                             length, threads};
  const WithoutGil released;
  return std::make_unique<Sublayer>(model, index, options);
}

void run_sublayer(Sublayer& sublayer, const py::buffer& residual,
                  const std::vector<int32_t>& tokens,
                  const std::optional<py::buffer>& cache_residual,
                  const std::optional<py::buffer>& first_inputs,
                  const std::optional<py::buffer>& last_inputs) {
  const calibration::SublayerRows rows{floats_of(residual), tokens, floats_of(cache_residual),
                                       floats_of(first_inputs), floats_of(last_inputs)};
  WithoutGil released;
  sublayer.run(rows, [&] { released.check_signals(); });
}

}  // namespace

void bind_calibration(py::module_& module) {
  bind_source_model(module);
  py::class_<Sublayer>(module, "Sublayer")
      .def(py::init(&load_sublayer), py::keep_alive<1, 2>())
      .def("run", run_sublayer, py::arg("residual"), py::arg("tokens"), py::arg("cache_residual"),
           py::kw_only(), py::arg("first_inputs") = py::none(),
           py::arg("last_inputs") = py::none());
  module.def("model_folder", &model_folder);
}

}  // namespace warpfuse
