// The parts of the module warpfuse._native.
#pragma once

#include <pybind11/pybind11.h>
#include <warpfuse/engine.h>

namespace warpfuse {

void bind_calibration(pybind11::module_& module);
void bind_commands(pybind11::module_& module);
void bind_dlpack(pybind11::module_& module);
void bind_doorbell(pybind11::module_& module);
void bind_engine(pybind11::module_& module);
void bind_gpu_ops(pybind11::module_& module);
void bind_host(pybind11::module_& module);
void bind_ops(pybind11::module_& module);
void bind_options(pybind11::module_& module);
void bind_tokenizer(pybind11::module_& module);

// The keyword arguments of Python's EngineInfo.
pybind11::dict to_python(const EngineInfo& info);

}  // namespace warpfuse
