#include "ops/shared_pool.h"

#include <pthread.h>

#include <memory>

namespace warpfuse::ops {

struct SharedPool::State {
  int threads = 0;
  std::mutex mutex;
  std::unique_ptr<ThreadPool> pool;
};

// Never destroyed: a daemon thread may be using it at exit, and a child has none of its threads.
SharedPool::State& SharedPool::state() {
  static auto* const state = new State;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { std::construct_at(state, int{state->threads}); });
  return *state;
}

SharedPool::SharedPool() : turn_(state().mutex) {}

ThreadPool& SharedPool::get() const {
  if (!state().pool) set_threads(state().threads);
  return *state().pool;
}

void SharedPool::set_threads(int threads) const {
  state().pool = std::make_unique<ThreadPool>(threads);
  state().threads = threads;
}

}  // namespace warpfuse::ops
