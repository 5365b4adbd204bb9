#include "bindings/python_mask.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <thread>

#include "bindings/gil.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

std::atomic<bool> python_is_exiting = false;
std::atomic<int> visitors = 0;

// Takes the GIL for its lifetime, unless Python is exiting. That would end this thread while the
// engine's destructor waits for it.
class Visit {
 public:
  Visit() {
    ++visitors;
    if (!python_is_exiting) gil_.emplace();
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    gil_.reset();
    visiting_python = nested_;
    --visitors;
  }

  bool admitted() const { return gil_.has_value(); }

 private:
  bool nested_ = std::exchange(visiting_python, true);
  std::optional<py::gil_scoped_acquire> gil_;
};

// Any thread may copy and drop the result.
std::shared_ptr<py::function> share(py::function function) {
  const auto release = [](py::function* held) {
    if (const Visit visit; visit.admitted()) delete held;
  };
  return {new py::function(std::move(function)), release};
}

}  // namespace

TokenMask python_mask(py::function start) {
  return [start = share(std::move(start)), next = std::shared_ptr<py::function>()](
             std::span<const int32_t> output, std::span<uint32_t> allowed) mutable {
    const Visit visit;
    if (!visit.admitted()) throw Error("Python is exiting");
    try {
      if (!next) next = share((*start)());
      const py::bytes words = output.empty() ? (*next)(py::none()) : (*next)(output.back());
      const std::string_view bytes = words;
      std::memcpy(allowed.data(), bytes.data(), std::min(bytes.size(), allowed.size_bytes()));
    } catch (const py::error_already_set& error) {
      // Python's own exception would need the GIL wherever it ends.
      const std::string message = py::str(error.value());
      if (error.matches(PyExc_ValueError)) throw std::invalid_argument(message);
      throw Error(message);
    }
  };
}

void guard_masks_at_exit() {
  pthread_atfork(nullptr, nullptr, [] { visitors = 0; });
  py::module_::import("atexit").attr("register")(py::cpp_function([] {
    python_is_exiting = true;
    const WithoutGil released;
    while (visitors > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }));
}

}  // namespace warpfuse
