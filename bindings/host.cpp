// The engine's readers of text files, and its count of cores, so that Python's agree with them.
#include <pybind11/stl/filesystem.h>

#include "bindings/bindings.h"
#include "core/host_limits.h"
#include "core/json.h"
#include "core/text_file.h"

namespace warpfuse {

void bind_host(pybind11::module_& module) {
  module.def("read_json_text", &read_json_text);
  module.def("read_model_text", &read_model_text);
  module.def("usable_cores", [] { return usable_cores(); });
}

}  // namespace warpfuse
