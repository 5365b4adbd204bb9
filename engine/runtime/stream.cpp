#include "runtime/stream.h"

#include <limits>
#include <utility>

namespace warpfuse {
namespace {

constexpr auto kForever = std::chrono::milliseconds::max();
constexpr size_t kAll = std::numeric_limits<size_t>::max();

}  // namespace

std::string_view name_of(FinishReason reason) {
  if (reason == FinishReason::kStop) return "stop";
  return reason == FinishReason::kLength ? "length" : "cancelled";
}

Stream::Stream(std::unique_ptr<State> state) : state_(std::move(state)) {}

Stream::Stream(Stream&&) noexcept = default;

Stream& Stream::operator=(Stream&& other) noexcept {
  Stream replaced(std::move(other));
  std::swap(state_, replaced.state_);
  return *this;
}

Stream::~Stream() {
  cancel();
  if (state_ && state_->guard.forked()) static_cast<void>(state_.release());
}

std::optional<Event> Stream::next() { return take(1); }

std::optional<Event> Stream::next_all() { return take(kAll); }

std::optional<Event> Stream::take(size_t most_tokens) {
  State& state = *state_;
  wait_for_event(kForever);
  if (state.finished) return std::nullopt;
  auto [event, finish, error] = state.request->read(state.delivered, most_tokens);
  if (error && event.token_ids.empty()) std::rethrow_exception(error);

  if (!state.text) state.text.emplace(state.request->task());
  for (const int32_t token : event.token_ids) event.text += state.text->push(token);
  state.delivered += event.token_ids.size();
  state.finished = finish && !error;
  if (state.finished) event.text += state.text->finish();
  if (event.token_ids.empty() && event.text.empty() && event.prompt_logprobs.empty())
    return std::nullopt;
  return std::move(event);
}

bool Stream::wait_for_event(std::chrono::milliseconds timeout) {
  state_->guard.check();
  return state_->request->wait_for_result(state_->delivered, timeout);
}

bool Stream::wait_for_end(std::chrono::milliseconds timeout) {
  state_->guard.check();
  return state_->request->wait_for_end(timeout);
}

Completion Stream::completion() {
  wait_for_end(kForever);
  const Request& request = *state_->request;
  auto [all, finish, error] = request.read(0, kAll);
  if (error) std::rethrow_exception(error);

  OutputText text(request.task());
  for (const int32_t token : all.token_ids) all.text += text.push(token);
  all.text += text.finish();
  return {
      .text = std::move(all.text),
      .token_ids = std::move(all.token_ids),
      .finish_reason = *finish,
      .prompt_tokens = request.task().prompt_size(),
      .cached_tokens = request.cached_tokens(),
      .logprobs = std::move(all.logprobs),
      .top_logprobs = std::move(all.top_logprobs),
      .time_to_first_token = request.time_to_first_result(),
      .total_time = request.time_to_last_result(),
      .speculated_tokens = request.speculated_tokens(),
      .prompt_logprobs = std::move(all.prompt_logprobs),
      .prompt_top_logprobs = std::move(all.prompt_top_logprobs),
      .drafted_tokens = request.drafted_tokens(),
  };
}

void Stream::notify(std::function<void()> wake) {
  state_->guard.check();
  state_->request->notify(std::move(wake));
}

void Stream::cancel() {
  if (state_ && !state_->guard.forked()) state_->request->cancel();
}

}  // namespace warpfuse
