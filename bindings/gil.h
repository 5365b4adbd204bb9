// Running native code without the GIL.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <chrono>
#include <memory>
#include <optional>
#include <thread>

namespace warpfuse {

// Releases the GIL for its lifetime. Unlike pybind11's guard, it lets a process exit cleanly while
// a daemon thread is inside the engine.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { acquire(); }

  // Runs Python's signal handlers, and throws what they raise. It is cheap to call often.
  void check_signals() {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_check_) return;
    next_check_ = now + kSignalInterval;

    std::optional<pybind11::error_already_set> raised;
    acquire();
    if (PyErr_CheckSignals() != 0) raised.emplace();
    thread_ = PyEval_SaveThread();
    if (raised) throw pybind11::error_already_set(*raised);
  }

 private:
  // Taking the GIL from a busy thread costs up to 5 ms.
  static constexpr std::chrono::milliseconds kSignalInterval{50};

  void acquire() noexcept {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // Python is exiting and called pthread_exit. Unwinding a destructor would abort the process,
      // so the thread sleeps until the end, as it does by itself from Python 3.14 on.
      while (true) pause();
    }
  }

  PyThreadState* thread_;
  std::chrono::steady_clock::time_point next_check_;
};

using Released = pybind11::call_guard<WithoutGil>;

// Set while a thread, perhaps an engine's own, runs Python code on behalf of a request.
inline thread_local bool visiting_python = false;

// Destructors take the engine's locks, whose holder may be waiting for the GIL.
struct DeleteWithoutGil {
  template <class T>
  void operator()(T* object) const {
    // The garbage collector may run there, and an engine's thread cannot wait for its own end.
    if (visiting_python) return std::thread([object] { delete object; }).detach();
    const WithoutGil released;
    delete object;
  }
};

template <class T>
using Owned = std::unique_ptr<T, DeleteWithoutGil>;

}  // namespace warpfuse
