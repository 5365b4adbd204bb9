// The parts of the module warpfuse._native.
#pragma once

#include <pybind11/pybind11.h>

namespace warpfuse {

void bind_calibration(pybind11::module_& module);
void bind_dlpack(pybind11::module_& module);
void bind_doorbell(pybind11::module_& module);
void bind_engine(pybind11::module_& module);
void bind_gpu_ops(pybind11::module_& module);
void bind_host(pybind11::module_& module);
void bind_ops(pybind11::module_& module);
void bind_tokenizer(pybind11::module_& module);

}  // namespace warpfuse
