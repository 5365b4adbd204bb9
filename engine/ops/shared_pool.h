// The threads that all single operations of a process share.
#pragma once

#include <mutex>

#include "core/thread_pool.h"

namespace warpfuse::ops {

// Waits for its turn, and has the pool to itself while it lives. A forked child gets a new pool.
class SharedPool {
 public:
  SharedPool();

  ThreadPool& get() const;

  // 0 means the cores that this process may use.
  void set_threads(int threads) const;

 private:
  struct State;
  static State& state();

  std::unique_lock<std::mutex> turn_;
};

}  // namespace warpfuse::ops
