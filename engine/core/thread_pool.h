// Threads that share the tasks of one loop at a time.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace warpfuse {

// Each thread works through its own consecutive share of a loop's tasks, so that it streams memory
// and touches no common counter, and then takes what the others have left. A loop waits for its
// tasks and not for the threads, so one that the system has set aside holds nobody up unless it
// has begun. Idle threads spin briefly and then sleep.
class ThreadPool {
 public:
  // The count includes the calling thread. 0 means the cores that this process may use.
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls task(0) to task(count - 1), then rethrows the first exception that any of them threw.
  // Allocates nothing. One thread may call it at a time, and never from within a task.
  template <class Task>
  void parallel_for(int count, const Task& task) {
    run({count, &task,
         [](const void* erased, int index) { (*static_cast<const Task*>(erased))(index); }});
  }

 private:
  struct Loop {
    int count = 0;
    const void* task = nullptr;
    void (*call)(const void* task, int index) = nullptr;
  };

  // Lets threads wait for a condition on atomics, at no cost to the waker while none sleeps.
  class Signal {
   public:
    template <class Condition>
    void wait_until(const Condition& condition);
    void notify();

   private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  static constexpr size_t kLineBytes = 64;

  // Tasks that nobody has claimed.
  class alignas(kLineBytes) Share {
   public:
    enum class End : uint8_t { kFront, kBack };

    void assign(int begin, int end) { tasks_.store({begin, end}, std::memory_order_release); }
    std::optional<int> claim(End end);

   private:
    struct alignas(uint64_t) Tasks {
      int begin, end;
    };
    std::atomic<Tasks> tasks_{Tasks{}};
  };

  void run(const Loop& loop);
  void take_tasks(int thread);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;  // by thread, the caller's first
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  Signal started_, finished_;

  alignas(kLineBytes) std::atomic<uint64_t> loops_ = 0;  // that have started
  Loop loop_;  // workers read it only while they hold one of its tasks
  alignas(kLineBytes) std::atomic<int> unfinished_ = 0;
};

}  // namespace warpfuse
