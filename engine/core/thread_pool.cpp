#include "core/thread_pool.h"

#include <chrono>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/host_limits.h"

namespace warpfuse {
namespace {

// Longer than the gap between two loops of a step, and far shorter than a step.
constexpr std::chrono::microseconds kSpinTime{100};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Condition>
void ThreadPool::Signal::wait_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!condition()) {
    relax();
    if (std::chrono::steady_clock::now() < deadline) continue;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, condition);
    --sleepers_;
    return;
  }
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

ThreadPool::ThreadPool(int threads) {
  if (threads == 0) threads = usable_cores();
  try {
    for (int index = 1; index < threads; ++index) workers_.emplace_back([this] { work(); });
  } catch (const std::system_error& error) {
    stop();
    fail<DeviceError>("cannot start ", threads, " threads (", error.what(),
                      "). Ask for fewer with the option `threads`");
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Loop& loop) {
  if (loop.count == 1) return loop.call(loop.task, 0);
  loop_ = loop;
  unfinished_ = loop.count;
  unclaimed_ = loop.count;
  started_.notify();
  take_tasks();
  finished_.wait_until([this] { return unfinished_ == 0; });
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks() {
  for (int left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    try {
      loop_.call(loop_.task, loop_.count - left);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    if (--unfinished_ == 0) finished_.notify();
    left = unclaimed_;
  }
}

void ThreadPool::work() {
  while (!stopping_) {
    started_.wait_until([this] { return unclaimed_ > 0 || stopping_; });
    take_tasks();
  }
}

}  // namespace warpfuse
