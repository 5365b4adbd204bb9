#include "runtime/generation_loop.h"

#include <utility>

#include "core/error.h"
#include "runtime/budget.h"

namespace warpfuse {
namespace {

// How often a device without memory is asked again, and a stalled loop looks for cancelled
// requests.
constexpr std::chrono::milliseconds kRetryInterval{20};

std::unique_ptr<Drafter> drafter_of(const Deployment& deployment) {
  if (deployment.speculate == 0) return nullptr;
  const std::optional<DrafterSpec>& spec = deployment.checkpoint.drafter;
  return make_drafter(spec ? &*spec : nullptr, deployment.plan, deployment.config);
}

}  // namespace

void fail_closed() { fail<Error>("the engine is closed; create a new one"); }

GenerationLoop::GenerationLoop(std::unique_ptr<Backend> backend, const Deployment& deployment)
    : drafter_(drafter_of(deployment)),
      scheduler_(
          deployment.config, windows_of(deployment.plan, deployment.config.max_context),
          deployment.pace, [this](int pages) { return grow(pages); }, drafter_.get(),
          deployment.speculate ? DraftPolicy()
                               : DraftPolicy(drafter_->traits, deployment.device->cost_of_row())),
      backend_(std::move(backend)),
      most_drafted_(deployment.speculate ? *deployment.speculate : drafter_->traits.usual_tokens),
      depth_(deployment.device->asynchronous() ? kMaxStepsInFlight : 1),
      cache_tokens_(deployment.info.kv_cache_tokens),
      pool_tokens_(int64_t{deployment.config.pages} * kPageTokens),
      masks_([this] { wake(); }),
      thread_([this] { run(); }) {}

GenerationLoop::~GenerationLoop() { stop(); }

void GenerationLoop::submit(RequestQueue requests) {
  {
    const std::lock_guard lock(mutex_);
    check_alive();
    arrivals_.splice(arrivals_.end(), requests);
  }
  wake();
}

void GenerationLoop::wake() {
  {
    const std::lock_guard lock(mutex_);
    woken_ = true;
  }
  on_work_.notify_one();
}

EngineStats GenerationLoop::stats() {
  const std::lock_guard lock(mutex_);
  check_alive();
  EngineStats stats = stats_;
  stats.waiting += static_cast<int>(arrivals_.size());
  for (int64_t* tokens : {&stats.kv_cache_tokens_used, &stats.kv_cache_tokens_allocated}) {
    *tokens = ceil_div(*tokens * cache_tokens_, pool_tokens_);
  }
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
  wake();
  thread_.join();
  masks_.stop();
  backend_.reset();
}

void GenerationLoop::run() {
  try {
    for (bool stalled = false; take_arrivals(stalled);) stalled = !advance();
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
bool GenerationLoop::take_arrivals(bool stalled) {
  std::unique_lock lock(mutex_);
  if (stalled && !scheduler_.idle())
    on_work_.wait_for(lock, kRetryInterval, [&] { return woken_; });
  woken_ = false;
  on_work_.wait(lock, [&] {
    scheduler_.enqueue(arrivals_);
    stats_ = scheduler_.stats();
    return stopping_ || !scheduler_.idle();
  });
  return !stopping_;
}

// Starts a step if there is one, and waits for the oldest unless another could start first. False
// if it could do neither, as when every request waits for memory or for its mask.
bool GenerationLoop::advance() {
  for (const auto& [slot, request] : scheduler_.admit()) {
    const Task& task = request->task();
    backend_->open(slot, task.sampler, task.biases, task.prompt, request->generated());
    request->return_mask();
  }
  update_masks();
  if (scheduler_.steps_in_flight() == 0) step_start_ = Clock::now();
  if (const ScheduledStep step = scheduler_.start_step(); !step.segments.empty()) {
    drafter_ ? drafter_->submit(step, *backend_) : backend_->submit(step);
    if (scheduler_.steps_in_flight() < depth_) return true;
  }
  if (scheduler_.steps_in_flight() == 0) return false;
  const std::span<const RowResult> results = backend_->collect();
  const Clock::time_point end = Clock::now();
  step_time_ = end - std::exchange(step_start_, end);
  scheduler_.finish_step(results, std::chrono::duration<double>(step_time_).count());
  return true;
}

// A row whose mask is late sits the step out. A short wait spares most rows that.
void GenerationLoop::update_masks() {
  bool asked = false;
  scheduler_.for_each_running([&](int /*slot*/, const std::shared_ptr<Request>& request) {
    if (!request->claim_mask()) return;
    masks_.ask(request);
    asked = true;
  });
  if (asked) masks_.wait_for(step_time_ / 8);
  scheduler_.for_each_running([&](int slot, const std::shared_ptr<Request>& request) {
    const std::span<const uint32_t> allowed = request->take_mask();
    if (!allowed.empty()) backend_->mask(slot, allowed, request->task().biases);
  });
}

int GenerationLoop::grow(int pages) {
  if (Clock::now() < next_growth_) return backend_->grow(0);
  const int grown = backend_->grow(pages);
  if (grown < pages) next_growth_ = Clock::now() + kRetryInterval;
  return grown;
}

}  // namespace warpfuse
