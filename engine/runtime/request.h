// A task under way: where the generation loop leaves results and a caller waits for them.
#pragma once

#include <warpfuse/engine.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "model/batch.h"
#include "runtime/masker.h"
#include "runtime/output_text.h"
#include "runtime/task.h"
#include "runtime/token_history.h"

namespace warpfuse {

using Clock = std::chrono::steady_clock;

// Thread-safe. It ends once, and whatever arrives after that is dropped.
class Request {
 public:
  // Reserves room for every result. Timings count from `start`.
  explicit Request(Task task, Clock::time_point start = Clock::now());

  const Task& task() const { return task_; }
  bool ended() const { return ended_; }

  // Where a back end is to write the logits of a row, or null if the task does not want them.
  float* logits_row(int row);
  float* draft_logits_row(int anchor, int index);  // this one allocates

  // The scheduler's notes.
  struct {
    int64_t arrival = 0;
    bool preempted = false;
    int awaited_after = 0;  // of the next arrivals: its caller reads nothing until they have ended
  } turn;

  // These three are for the generation loop alone, which is what writes the results.
  std::span<const int32_t> generated() const;
  TokenHistory history() const { return {task_.prompt, generated()}; }
  int next_result_row() const;

  // Each new mask is claimed by the loop, computed on any thread, and taken by the loop.
  bool claim_mask();                      // false unless one is due
  void compute_mask();                    // may end the request
  std::span<const uint32_t> take_mask();  // empty unless there is a new one
  void return_mask();                     // to be taken again, since its slot has lost it
  bool awaits_mask() const { return masker_ && mask_state_ != MaskState::kTaken; }

  // Only the first call counts.
  void set_cached_tokens(int count);

  void count_drafted(int tokens);

  // Takes the next result, and ends the request if that is its last. Does not allocate.
  void accept(const RowResult& result, bool speculated = false);
  void cancel();
  void fail_with(std::exception_ptr error);

  // As Stream::notify().
  void notify(std::function<void()> wake);

  // Both are true at once if the request has ended.
  bool wait_for_result(size_t index, std::chrono::milliseconds timeout) const;
  bool wait_for_end(std::chrono::milliseconds timeout) const;

  struct Excerpt {
    Event results;                       // without text
    std::optional<FinishReason> finish;  // set when no result will follow these
    std::exception_ptr error;            // set, with `finish`, if the request failed
  };
  // Copies up to `count` of the results that have arrived, from index `first` on. The scores of
  // the prompt come with index 0.
  Excerpt read(size_t first, size_t count) const;

  // These are for a request that has ended.
  int cached_tokens() const { return cached_tokens_.value_or(0); }
  int drafted_tokens() const { return drafted_tokens_; }
  int speculated_tokens() const { return speculated_tokens_; }
  double time_to_first_result() const;
  double time_to_last_result() const;
  std::vector<float> take_logits() { return std::move(logits_); }
  const std::vector<DraftLogits>& draft_logits() const { return draft_logits_; }

 private:
  enum class MaskState : uint8_t { kDue, kClaimed, kComputed, kTaken };

  // The log-probabilities of some rows.
  struct Scores {
    std::vector<float> chosen;
    std::vector<TokenLogprob> top;  // [rows, alternatives_]
  };

  void reserve(Scores& scores, size_t rows) const;
  void add(const RowResult& result, Scores& scores) const;
  void copy(const Scores& scores, size_t first, size_t last, std::vector<float>& chosen,
            std::vector<TopLogprobs>& top) const;

  void record(const RowResult& result);
  bool stops_at(int32_t token);
  void end(FinishReason reason, std::exception_ptr error = nullptr);

  const Task task_;
  const Clock::time_point start_;
  const bool keeps_logprobs_;
  const int alternatives_;  // per token
  std::optional<OutputText> stop_watch_;
  std::optional<Masker> masker_;
  std::atomic<MaskState> mask_state_ = MaskState::kDue;
  std::vector<float> logits_;  // [results, vocab_size]
  std::vector<DraftLogits> draft_logits_;

  mutable std::mutex mutex_;
  // Two, so that a token does not wake a caller who only waits for the end.
  mutable std::condition_variable on_result_, on_end_;
  std::function<void()> wake_;
  std::optional<int> cached_tokens_;
  int drafted_tokens_ = 0;
  int speculated_tokens_ = 0;
  TokenIds tokens_;
  Scores prompt_scores_, scores_;
  Clock::time_point first_result_, last_result_;
  std::atomic<bool> ended_ = false;
  FinishReason finish_reason_ = FinishReason::kLength;
  std::exception_ptr error_;
};

}  // namespace warpfuse
