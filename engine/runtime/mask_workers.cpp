#include "runtime/mask_workers.h"

#include <algorithm>
#include <system_error>
#include <utility>

namespace warpfuse {

MaskWorkers::MaskWorkers(std::function<void()> on_mask) : on_mask_(std::move(on_mask)) {}

MaskWorkers::~MaskWorkers() { stop(); }

void MaskWorkers::ask(const std::shared_ptr<Request>& request) {
  const std::lock_guard lock(mutex_);
  try {
    if (std::ssize(threads_) <= std::min(unfinished_, kMostThreads - 1)) {
      threads_.emplace_back([this] { work(); });
    }
  } catch (const std::system_error&) {
    if (threads_.empty()) return request->fail_with(std::current_exception());
  }
  queue_.push_back(request);
  ++unfinished_;
  on_asked_.notify_one();
}

void MaskWorkers::wait_for(Clock::duration timeout) {
  std::unique_lock lock(mutex_);
  on_all_done_.wait_for(lock, timeout, [&] { return unfinished_ == 0; });
}

void MaskWorkers::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  on_asked_.notify_all();
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
  queue_.clear();
}

void MaskWorkers::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    on_asked_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    std::shared_ptr<Request> request = std::move(queue_.front());
    queue_.erase(queue_.begin());
    lock.unlock();
    request->compute_mask();
    request.reset();  // a callback's destructor may block too
    on_mask_();
    lock.lock();
    if (--unfinished_ == 0) on_all_done_.notify_one();
  }
}

}  // namespace warpfuse
