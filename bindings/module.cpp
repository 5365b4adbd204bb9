// The module warpfuse._native. It is private: python/warpfuse/ is the public face.
#include <pybind11/stl/filesystem.h>
#include <warpfuse/engine.h>

#include <cstring>
#include <stdexcept>

#include "bindings/bindings.h"
#include "checkpoint/adapter/adapter.h"
#include "checkpoint/checkpoint.h"
#include "cuda/runtime/cuda_device.h"
#include "runtime/options.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

// A message may quote a path or a damaged file, so it need not be UTF-8.
void raise(const char* module, const char* type, const std::exception& error) {
  const char* text = error.what();
  const auto message = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(std::strlen(text)), "backslashreplace"));
  py::set_error(py::module_::import(module).attr(type), message);
}

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const ModelError& error) {
    raise("warpfuse.errors", "ModelError", error);
  } catch (const DeviceError& error) {
    raise("warpfuse.errors", "DeviceError", error);
  } catch (const Error& error) {
    raise("warpfuse.errors", "Error", error);
  } catch (const std::invalid_argument& error) {
    raise("builtins", "ValueError", error);
  }
}

}  // namespace
}  // namespace warpfuse

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(warpfuse::translate);
  module.def("version", &warpfuse::version);
  module.def("nvidia_gpu_present", &warpfuse::nvidia_gpu_present);
  module.def("check_config", &warpfuse::check_config);
  module.def("check_adapter", &warpfuse::check_adapter);
  module.def("is_adapter", &warpfuse::is_adapter);
  module.def("shape_config",
             [](const std::string& name) { return std::string(warpfuse::shape_config(name)); });
  module.def("check_options", &warpfuse::check_options);
  warpfuse::bind_host(module);
  warpfuse::bind_calibration(module);
  warpfuse::bind_options(module);
  warpfuse::bind_engine(module);
  warpfuse::bind_commands(module);
  warpfuse::bind_doorbell(module);
  warpfuse::bind_tokenizer(module);
  warpfuse::bind_dlpack(module);
  warpfuse::bind_ops(module);
  warpfuse::bind_gpu_ops(module);
}
