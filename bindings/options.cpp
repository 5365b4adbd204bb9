// The tables of options, and the structs that they describe.
#include <pybind11/stl.h>

#include <initializer_list>

#include "bindings/bindings.h"
#include "bindings/python_mask.h"
#include "cli/arguments.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

// python/warpfuse/_arguments.py has a conversion for each name.
template <class Type>
constexpr const char* kTypeName = kTypeName<typename Type::value_type>;  // of an optional
// clang-format off
template <> constexpr const char* kTypeName<bool> = "bool";
template <> constexpr const char* kTypeName<int> = "int32";
template <> constexpr const char* kTypeName<int64_t> = "int64";
template <> constexpr const char* kTypeName<uint64_t> = "uint64";
template <> constexpr const char* kTypeName<float> = "float";
template <> constexpr const char* kTypeName<std::string> = "text";
template <> constexpr const char* kTypeName<std::vector<std::string>> = "texts";
template <> constexpr const char* kTypeName<TokenIds> = "token_ids";
template <> constexpr const char* kTypeName<std::map<int32_t, float>> = "biases";
// clang-format on

// An Option of any struct.
struct OptionInfo {
  std::string name, type, value_name, help;
  bool is_on_by_default;
};

template <class Owner>
OptionInfo describe(const Option<Owner>& option) {
  const auto type_name = []<class Type>(Type Owner::* /*field*/) { return kTypeName<Type>; };
  const std::string type = std::visit(type_name, option.field);
  return {option.name, option.unset_is_auto ? type + "_or_auto" : type,
          std::string(option.value_name), option.help(), option.is_on_by_default()};
}

// The class lists its `options`, and an object is indexed by their names.
template <class Owner>
py::class_<Owner> bind_struct(
    py::module_& module, const char* name,
    std::initializer_list<std::pair<const char*, OptionTable<Owner>>> tables) {
  std::map<std::string, decltype(Option<Owner>::field)> fields;
  py::list all;
  for (const auto& [title, table] : tables) {
    py::list options;
    for (const Option<Owner>& option : table) {
      fields.emplace(option.name, option.field);
      options.append(describe(option));
    }
    module.attr("OPTIONS")[title] = options;
    all += options;
  }
  const auto get = [fields](const Owner& owner, const std::string& option) {
    return std::visit([&](auto field) { return py::cast(owner.*field); }, fields.at(option));
  };
  const auto set = [fields](Owner& owner, const std::string& option, const py::object& value) {
    std::visit([&]<class Type>(Type Owner::* field) { owner.*field = value.cast<Type>(); },
               fields.at(option));
  };
  py::class_<Owner> bound(module, name);
  bound.attr("options") = all;
  return bound.def(py::init()).def("__getitem__", get).def("__setitem__", set);
}

}  // namespace

void bind_options(py::module_& module) {
  py::class_<OptionInfo>(module, "Option")
      .def_readonly("name", &OptionInfo::name)
      .def_readonly("type", &OptionInfo::type)
      .def_readonly("value_name", &OptionInfo::value_name)
      .def_readonly("help", &OptionInfo::help)
      .def_readonly("is_on_by_default", &OptionInfo::is_on_by_default);
  module.attr("OPTIONS") = py::dict();

  bind_struct<EngineOptions>(module, "EngineOptions", {{"engine", engine_options()}});
  bind_struct<SamplingParams>(module, "SamplingParams",
                              {{"sampling", sampling_options()},
                               {"stopping", stopping_options()},
                               {"result", result_options()}})
      .def("set_mask", [](SamplingParams& params, py::function start) {
        params.mask = python_mask(std::move(start));
      });
  bind_struct<cli::PythonOptions>(
      module, "PythonOptions",
      {{"constraint", cli::constraint_options()}, {"hub", cli::hub_options()}});
}

}  // namespace warpfuse
