#include "runtime/generation_loop.h"

#include <utility>

#include "core/error.h"

namespace warpfuse {

void fail_closed() { fail<Error>("the engine is closed; create a new one"); }

GenerationLoop::GenerationLoop(std::unique_ptr<Backend> backend, const BackendConfig& config,
                               bool run_ahead)
    : scheduler_(config),
      backend_(std::move(backend)),
      depth_(run_ahead ? kMaxStepsInFlight : 1),
      thread_([this] { run(); }) {}

GenerationLoop::~GenerationLoop() { stop(); }

void GenerationLoop::submit(RequestQueue requests) {
  {
    const std::lock_guard lock(mutex_);
    check_alive();
    arrivals_.splice(arrivals_.end(), requests);
  }
  on_work_.notify_one();
}

EngineStats GenerationLoop::stats() {
  const std::lock_guard lock(mutex_);
  check_alive();
  EngineStats stats = stats_;
  stats.waiting += static_cast<int>(arrivals_.size());
  return stats;
}

void GenerationLoop::check_alive() const {
  if (stopping_) fail_closed();
  if (failure_) std::rethrow_exception(failure_);
}

void GenerationLoop::stop() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(stopping_, true)) return;
  }
  on_work_.notify_one();
  thread_.join();
  backend_.reset();
}

void GenerationLoop::run() {
  try {
    while (take_arrivals()) advance();
    scheduler_.end_all(
        std::make_exception_ptr(Error("the engine was closed before this request had ended")));
    while (scheduler_.steps_in_flight() > 0) scheduler_.finish_step(backend_->collect());
  } catch (const std::exception& error) {
    // What the device holds is now unknown, and wrong tokens would be worse than none.
    const std::lock_guard lock(mutex_);
    failure_ = std::make_exception_ptr(DeviceError(
        concat("the device failed, so this engine must be replaced by a new one: ", error.what())));
    scheduler_.enqueue(arrivals_);
    scheduler_.end_all(failure_);
  }
}

// Sleeps while there is nothing to do. False when it is time to stop.
bool GenerationLoop::take_arrivals() {
  std::unique_lock lock(mutex_);
  on_work_.wait(lock, [&] {
    scheduler_.enqueue(arrivals_);
    stats_ = scheduler_.stats();
    return stopping_ || !scheduler_.idle();
  });
  return !stopping_;
}

// Starts a step if there is one, and waits for the oldest unless another could start first.
void GenerationLoop::advance() {
  for (const auto& [slot, task] : scheduler_.admit()) {
    backend_->open(slot, task->sampler, task->biases, task->prompt, {});
  }
  scheduler_.for_each_running([&](int slot, Request& request) {
    const std::span<const uint32_t> allowed = request.next_mask();
    if (!allowed.empty()) backend_->mask(slot, allowed, request.task().biases);
  });
  if (const Batch batch = scheduler_.start_step(); !batch.segments.empty()) {
    backend_->submit(batch);
    if (scheduler_.steps_in_flight() < depth_) return;
  }
  if (scheduler_.steps_in_flight() > 0) scheduler_.finish_step(backend_->collect());
}

}  // namespace warpfuse
