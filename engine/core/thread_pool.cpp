#include "core/thread_pool.h"

#include <chrono>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/host_limits.h"
#include "core/math.h"

namespace warpfuse {
namespace {

// Longer than the gap between two loops of a step, and far shorter than a step.
constexpr std::chrono::microseconds kSpinTime{100};

// A longer wait may be for a thread that needs this core.
constexpr std::chrono::microseconds kYieldTime{10};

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
  if (condition()) return;
  const auto start = std::chrono::steady_clock::now();
  while (!condition()) {
    relax();
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited >= kYieldTime) std::this_thread::yield();
    if (waited < kSpinTime) continue;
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

std::optional<int> ThreadPool::Share::claim(End end) {
  for (Tasks left = tasks_.load(std::memory_order_relaxed); left.begin < left.end;) {
    Tasks rest = left;
    const int task = end == End::kFront ? rest.begin++ : --rest.end;
    if (tasks_.compare_exchange_weak(left, rest, std::memory_order_acquire)) return task;
  }
  return std::nullopt;
}

// A thread's start may allocate, so it is over before the first loop.
ThreadPool::ThreadPool(int threads) : shares_(threads == 0 ? usable_cores() : threads) {
  unfinished_ = this->threads() - 1;
  try {
    for (int thread = 1; thread < this->threads(); ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail<DeviceError>("cannot start ", this->threads(), " threads (", error.what(),
                      "). Ask for fewer with the option `threads`");
  }
  finished_.wait_until([this] { return unfinished_ == 0; });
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
  unfinished_.store(loop.count, std::memory_order_relaxed);
  const auto start_of = [&](int64_t thread) {
    return static_cast<int>(ceil_div<int64_t>(thread * loop.count, threads()));
  };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].assign(start_of(thread), start_of(thread + 1));
  }
  ++loops_;
  started_.notify();
  take_tasks(0);
  finished_.wait_until([this] { return unfinished_ == 0; });
  if (failed_ && failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks(int thread) {
  int done = 0;
  for (int step = 0; step < threads(); ++step) {
    Share& share = shares_[(thread + step) % threads()];
    while (const auto task = share.claim(step == 0 ? Share::End::kFront : Share::End::kBack)) {
      try {
        loop_.call(loop_.task, *task);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      ++done;
    }
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

void ThreadPool::work(int thread) {
  if (--unfinished_ == 0) finished_.notify();
  for (uint64_t seen = 0; !stopping_;) {
    started_.wait_until([&] { return loops_ != seen || stopping_; });
    seen = loops_;
    take_tasks(thread);
  }
}

}  // namespace warpfuse
