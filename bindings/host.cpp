// The engine's readers of a model's files, and its count of cores, so that Python's agree with
// them.
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings/bindings.h"
#include "checkpoint/find_weights.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/gguf/paths.h"
#include "core/host_limits.h"
#include "core/json.h"
#include "core/text_file.h"

namespace warpfuse {

void bind_host(pybind11::module_& module) {
  module.def("read_json_text", &read_json_text);
  module.def("read_model_text", &read_model_text);
  module.def("find_gguf", &find_gguf);
  module.def("find_weights", &find_weights);
  module.def("is_gguf_model_name", &gguf::is_model_name);
  module.def("read_gguf_chat_settings", &gguf::read_chat_settings);
  module.def("usable_cores", [] { return usable_cores(); });
}

}  // namespace warpfuse
