// Threads that share the tasks of one loop at a time.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace warpfuse {

// A loop waits for its tasks and not for the threads, so one that the system has set aside holds
// nobody up unless it is inside a task. Idle threads spin briefly and then sleep.
class ThreadPool {
 public:
  // The count includes the calling thread. 0 means the cores that this process may use.
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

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

  void run(const Loop& loop);
  void take_tasks();
  void work();
  void stop();

  Loop loop_;  // workers read it only while they hold one of its tasks
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  Signal started_, finished_;
  std::vector<std::thread> workers_;
};

}  // namespace warpfuse
