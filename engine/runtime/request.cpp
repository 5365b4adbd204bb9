#include "runtime/request.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace warpfuse {
namespace {

using std::chrono::milliseconds;

// A deadline any later could overflow the clock.
constexpr milliseconds kLongestWait = std::chrono::years(100);

// Even a wait of no time would sleep for the timer's slack.
template <class Ready>
bool wait(std::condition_variable& signal, std::mutex& mutex, milliseconds timeout, Ready ready) {
  std::unique_lock lock(mutex);
  return timeout.count() > 0 ? signal.wait_for(lock, std::min(timeout, kLongestWait), ready)
                             : ready();
}

std::exception_ptr overflow_error() {
  return std::make_exception_ptr(ModelError(
      "the model's logits are infinite or NaN. If its activations are fp16, as those of quantised "
      "weights are by default, they have probably overflowed: load it with dtype=\"bf16\" "
      "(--dtype bf16), or with device=\"cpu\" too if the GPU has no bf16. Otherwise its weights "
      "are damaged"));
}

double seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace

Request::Request(Task task, Clock::time_point start)
    : task_(std::move(task)),
      start_(start),
      keeps_logprobs_(task_.goal == Goal::kScore || task_.sampler.logprobs >= 0),
      alternatives_(std::clamp(task_.sampler.logprobs, 0, task_.vocab_size)),
      first_result_(start),
      last_result_(start),
      ended_(task_.results + task_.scored_rows == 0) {
  const auto results = static_cast<size_t>(task_.results);
  if (!task_.stop.empty()) stop_watch_.emplace(task_);
  if (task_.goal == Goal::kLogits) logits_.resize(results * task_.vocab_size);
  if (task_.changes_mask_at(0)) masker_.emplace(task_);
  if (keeps_logprobs_) reserve(scores_, results);
  reserve(prompt_scores_, task_.scored_rows);
  tokens_.reserve(results);
}

float* Request::logits_row(int row) {
  if (task_.goal != Goal::kLogits) return nullptr;
  return logits_.data() + static_cast<size_t>(row) * task_.vocab_size;
}

float* Request::draft_logits_row(int anchor, int index) {
  if (!task_.keeps_draft_logits) return nullptr;
  const std::lock_guard lock(mutex_);
  if (ended_) return nullptr;
  draft_logits_.push_back({anchor, index, std::vector<float>(task_.vocab_size)});
  return draft_logits_.back().logits.data();
}

std::span<const int32_t> Request::generated() const {
  return std::span(tokens_).first(task_.goal == Goal::kGenerate ? tokens_.size() : 0);
}

int Request::next_result_row() const {
  return task_.first_result_row() + static_cast<int>(prompt_scores_.chosen.size() + tokens_.size());
}

bool Request::claim_mask() {
  if (!masker_ || ended_ || mask_state_ != MaskState::kDue) return false;
  mask_state_ = MaskState::kClaimed;
  return true;
}

// The callback runs without the lock, so it holds up no reader. No token is drawn meanwhile.
void Request::compute_mask() {
  try {
    if (masker_ && !ended_ && masker_->update(tokens_)) {
      mask_state_ = MaskState::kComputed;
      return;
    }
    const std::lock_guard lock(mutex_);
    if (!ended_) end(FinishReason::kStop);
  } catch (...) {
    fail_with(std::current_exception());
  }
}

std::span<const uint32_t> Request::take_mask() {
  if (!masker_ || mask_state_ != MaskState::kComputed) return {};
  mask_state_ = MaskState::kTaken;
  return masker_->allowed();
}

void Request::return_mask() {
  if (mask_state_ == MaskState::kTaken) mask_state_ = MaskState::kComputed;
}

void Request::set_cached_tokens(int count) {
  const std::lock_guard lock(mutex_);
  if (!ended_ && !cached_tokens_) cached_tokens_ = count;
}

void Request::count_drafted(int tokens) {
  const std::lock_guard lock(mutex_);
  if (!ended_) drafted_tokens_ += tokens;
}

void Request::accept(const RowResult& result, bool speculated) {
  {
    const std::lock_guard lock(mutex_);
    if (ended_) return;
    if (!result.finite) return end(FinishReason::kCancelled, overflow_error());
    last_result_ = Clock::now();
    if (std::ssize(prompt_scores_.chosen) < task_.scored_rows) {
      add(result, prompt_scores_);
      if (std::ssize(prompt_scores_.chosen) == task_.rows() && task_.results == 0)
        end(FinishReason::kLength);
      return;
    }
    record(result);
    if (speculated) ++speculated_tokens_;
    if (stops_at(result.token)) return end(FinishReason::kStop);
    if (std::ssize(tokens_) == task_.results) return end(FinishReason::kLength);
    if (wake_) wake_();
  }
  on_result_.notify_all();
}

void Request::cancel() { fail_with(nullptr); }

void Request::fail_with(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (!ended_) end(FinishReason::kCancelled, std::move(error));
}

void Request::notify(std::function<void()> wake) {
  const std::lock_guard lock(mutex_);
  wake_ = std::move(wake);
}

bool Request::wait_for_result(size_t index, milliseconds timeout) const {
  return wait(on_result_, mutex_, timeout, [&] { return ended_ || index < tokens_.size(); });
}

bool Request::wait_for_end(milliseconds timeout) const {
  return wait(on_end_, mutex_, timeout, [&] { return ended(); });
}

Request::Excerpt Request::read(size_t first, size_t count) const {
  const std::lock_guard lock(mutex_);
  const size_t last = first + std::min(count, tokens_.size() - first);
  Excerpt excerpt;
  Event& event = excerpt.results;
  event.token_ids.assign(tokens_.data() + first, tokens_.data() + last);
  if (keeps_logprobs_) copy(scores_, first, last, event.logprobs, event.top_logprobs);
  if (first == 0) {
    copy(prompt_scores_, 0, prompt_scores_.chosen.size(), event.prompt_logprobs,
         event.prompt_top_logprobs);
  }
  if (ended_ && last == tokens_.size()) {
    excerpt.finish = finish_reason_;
    excerpt.error = error_;
  }
  return excerpt;
}

double Request::time_to_first_result() const { return seconds(first_result_ - start_); }

double Request::time_to_last_result() const { return seconds(last_result_ - start_); }

void Request::reserve(Scores& scores, size_t rows) const {
  scores.chosen.reserve(rows);
  scores.top.reserve(rows * alternatives_);
}

void Request::add(const RowResult& result, Scores& scores) const {
  scores.chosen.push_back(result.logprob);
  scores.top.insert(scores.top.end(), result.top, result.top + alternatives_);
}

void Request::copy(const Scores& scores, size_t first, size_t last, std::vector<float>& chosen,
                   std::vector<TopLogprobs>& top) const {
  chosen.assign(scores.chosen.data() + first, scores.chosen.data() + last);
  if (task_.sampler.logprobs < 0) return;
  for (size_t row = first; row < last; ++row) {
    TopLogprobs& best = top.emplace_back();
    for (const auto& [token, logprob] :
         std::span(scores.top).subspan(row * alternatives_, alternatives_)) {
      best.emplace_back(token, logprob);
    }
  }
}

void Request::record(const RowResult& result) {
  if (tokens_.empty()) first_result_ = last_result_;
  tokens_.push_back(result.token);
  if (task_.changes_mask_at(static_cast<int>(tokens_.size()))) mask_state_ = MaskState::kDue;
  if (keeps_logprobs_) add(result, scores_);
}

bool Request::stops_at(int32_t token) {
  if (task_.is_eos(token)) return true;
  if (!stop_watch_) return false;
  stop_watch_->push(token);
  return stop_watch_->met_stop_string();
}

void Request::end(FinishReason reason, std::exception_ptr error) {
  finish_reason_ = reason;
  error_ = std::move(error);
  ended_ = true;
  on_result_.notify_all();
  on_end_.notify_all();
  if (wake_) wake_();
}

}  // namespace warpfuse
