// Threads that run requests' mask callbacks, so that no step waits for one.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/request.h"

namespace warpfuse {

// A thread starts only when a mask finds the others busy.
class MaskWorkers {
 public:
  // `on_mask` is called, on a worker, after each mask.
  explicit MaskWorkers(std::function<void()> on_mask);
  ~MaskWorkers();

  // Has a worker call Request::compute_mask().
  void ask(const std::shared_ptr<Request>& request);

  // Returns early once every mask is there.
  void wait_for(Clock::duration timeout);

  // Waits for the callbacks under way, and drops the other requests.
  void stop();

 private:
  static constexpr int kMostThreads = 16;

  void work();

  const std::function<void()> on_mask_;
  std::mutex mutex_;
  std::condition_variable on_asked_, on_all_done_;
  std::vector<std::shared_ptr<Request>> queue_;
  int unfinished_ = 0;  // queued or under way
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace warpfuse
