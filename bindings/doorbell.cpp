// Wakes an event loop from the engine's thread, which must never wait for the GIL.
#include <pybind11/stl.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <warpfuse/engine.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include "bindings/bindings.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

// A file descriptor that is readable while some stream has rung and has not been answered.
class Doorbell : public std::enable_shared_from_this<Doorbell> {
 public:
  using Key = uintptr_t;

  Doorbell() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ >= 0) return;
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;
  ~Doorbell() { close(descriptor_); }

  int fileno() const { return descriptor_; }

  // Has the stream ring once, at its next token or its end. It does not keep the descriptor open.
  void expect(Stream& stream, Key key) {
    stream.notify([weak = weak_from_this(), key] {
      if (const auto doorbell = weak.lock()) doorbell->ring(key);
    });
    const std::lock_guard lock(mutex_);
    expected_.insert(key);
  }

  void forget(Key key) {
    const std::lock_guard lock(mutex_);
    expected_.erase(key);
  }

  // Those that have rung since the last answer.
  std::set<Key> answer() {
    const std::lock_guard lock(mutex_);
    eventfd_t rings = 0;
    eventfd_read(descriptor_, &rings);
    return std::exchange(rung_, {});
  }

 private:
  // This holds up the engine, so it allocates nothing, and a whole batch shares one system call.
  void ring(Key key) {
    const std::lock_guard lock(mutex_);
    const bool added = rung_.insert(expected_.extract(key)).inserted;
    if (added && rung_.size() == 1) eventfd_write(descriptor_, 1);
  }

  const int descriptor_;
  std::mutex mutex_;
  std::set<Key> expected_, rung_;
};

}  // namespace

// These keep the GIL: their locks are held briefly, and by nobody who waits for it.
void bind_doorbell(py::module_& module) {
  py::class_<Doorbell, std::shared_ptr<Doorbell>>(module, "Doorbell")
      .def(py::init())
      .def("fileno", &Doorbell::fileno)
      .def("expect", &Doorbell::expect)
      .def("forget", &Doorbell::forget)
      .def("answer", &Doorbell::answer);
}

}  // namespace warpfuse
