// The one loop behind every call: a thread that carries the scheduler's steps to a back end.
#pragma once

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "model/backend.h"
#include "runtime/deployment.h"
#include "runtime/mask_workers.h"
#include "runtime/scheduler.h"

namespace warpfuse {

[[noreturn]] void fail_closed();

class GenerationLoop {
 public:
  // On an asynchronous device, a step is submitted while the one before it still runs.
  GenerationLoop(std::unique_ptr<Backend> backend, const Deployment& deployment);
  ~GenerationLoop();

  // The requests reach the scheduler together. Throws once the loop has stopped or failed.
  void submit(RequestQueue requests);

  // In one step, of a request that may draft.
  int most_drafted() const { return most_drafted_; }

  // Throws likewise.
  EngineStats stats();

  // Fails every unfinished request, waits for the device and destroys the back end.
  void stop();

 private:
  void check_alive() const;
  void run();
  void wake();
  bool take_arrivals(bool stalled);
  bool advance();
  void update_masks();
  int grow(int pages);

  // The thread's own. A back end that failed may still write logits into requests, so it goes
  // first.
  std::unique_ptr<Drafter> drafter_;  // null if nothing is drafted
  Scheduler scheduler_;
  std::unique_ptr<Backend> backend_;
  const int most_drafted_;
  const int depth_;                // steps to keep in flight
  Clock::duration step_time_{};    // of the latest step
  Clock::time_point step_start_;   // of the oldest in flight: when the device could turn to it
  Clock::time_point next_growth_;  // after the device has refused one

  // The stats count pages by their share of kv_cache_tokens, whatever they hold.
  const int64_t cache_tokens_;
  const int64_t pool_tokens_;  // kPageTokens for each page of the limit

  std::mutex mutex_;
  std::condition_variable on_work_;
  RequestQueue arrivals_;
  EngineStats stats_;  // without the arrivals
  bool woken_ = false;
  bool stopping_ = false;
  std::exception_ptr failure_;

  MaskWorkers masks_;
  std::thread thread_;
};

}  // namespace warpfuse
