#include <warpfuse/engine.h>

#include <mutex>
#include <stdexcept>
#include <utility>

#include "core/error.h"
#include "runtime/deployment.h"
#include "runtime/fork_guard.h"
#include "runtime/generation_loop.h"
#include "runtime/stream.h"
#include "runtime/task.h"
#include "text/decoder.h"

namespace warpfuse {
namespace {

constexpr std::chrono::milliseconds kPollInterval{20};

EngineInfo info_of(const Deployment& deployment) {
  EngineInfo info = deployment.info;
  info.default_temperature = default_temperature(deployment.checkpoint.generation);
  return info;
}

}  // namespace

// What close() gives up. A call under way shares it, and finds the loop stopped.
struct LoadedModel {
  explicit LoadedModel(const Deployment& deployment)
      : loop(load(deployment), deployment),
        tasks{deployment.info.vocab_size,
              deployment.info.max_context,
              deployment.info.kv_cache_tokens,
              deployment.checkpoint.generation,
              deployment.tokenizer,
              deployment.prefix_cache,
              loop.most_drafted()} {}

  // The logits or the scores of a prompt.
  std::vector<float> evaluate(const Prompt& prompt, Goal goal, const EvaluateOptions& options) {
    const auto request = std::make_shared<Request>(tasks.evaluation(prompt, goal, options));
    loop.submit({request});
    try {
      do {
        if (options.poll) options.poll();
      } while (!request->wait_for_end(kPollInterval));
    } catch (...) {
      request->cancel();
      throw;
    }
    auto [results, finish, error] = request->read(0, request->task().results);
    if (error) std::rethrow_exception(error);
    return goal == Goal::kLogits ? request->take_logits() : std::move(results.logprobs);
  }

  GenerationLoop loop;
  const TaskFactory tasks;
};

struct Engine::State {
  std::shared_ptr<LoadedModel> model() {
    guard.check();
    const std::lock_guard lock(mutex);
    if (!loaded) fail_closed();
    return loaded;
  }

  const EngineInfo info;
  std::shared_ptr<LoadedModel> loaded;
  std::mutex mutex;  // guards the pointer above
  const ForkGuard guard;
};

std::string_view version() { return WARPFUSE_VERSION; }

Engine::Engine(const std::filesystem::path& model, const EngineOptions& options)
    : Engine(deploy(model, options)) {}

Engine::Engine(const RandomShape& shape, const EngineOptions& options)
    : Engine(deploy(shape, options)) {}

Engine::Engine(const Deployment& deployment)
    : state_(new State{info_of(deployment), std::make_shared<LoadedModel>(deployment)}) {}

Engine::Engine(Engine&&) noexcept = default;

Engine& Engine::operator=(Engine&& other) noexcept {
  Engine replaced(std::move(other));
  std::swap(state_, replaced.state_);
  return *this;
}

Engine::~Engine() {
  close();
  if (state_ && state_->guard.forked()) static_cast<void>(state_.release());
}

std::string Engine::generate(const Prompt& prompt, const SamplingParams& params) {
  return complete(prompt, params).text;
}

Completion Engine::complete(const Prompt& prompt, const SamplingParams& params) {
  return stream(prompt, params).completion();
}

Stream Engine::stream(const Prompt& prompt, const SamplingParams& params) {
  if (params.n > 1) {
    fail<std::invalid_argument>("n is ", params.n, ", but this call gives one result; use ",
                                "stream_all");
  }
  return std::move(stream_all({&prompt, 1}, {&params, 1}).front());
}

std::vector<Stream> Engine::stream_all(std::span<const Prompt> prompts,
                                       std::span<const SamplingParams> params, Reading reading) {
  const Clock::time_point start = Clock::now();
  const auto model = state_->model();
  if (params.size() != 1 && params.size() != prompts.size()) {
    fail<std::invalid_argument>("params has ", params.size(), " entries for ", prompts.size(),
                                " prompts; give one for all, or one per prompt");
  }
  RequestQueue requests;
  std::vector<Stream> streams;
  for (size_t index = 0; index < prompts.size(); ++index) {
    try {
      const SamplingParams& own = params[params.size() == 1 ? 0 : index];
      for (Task& task : model->tasks.generations(prompts[index], own)) {
        requests.push_back(std::make_shared<Request>(std::move(task), start));
        streams.push_back(Stream(std::make_unique<Stream::State>(requests.back())));
      }
    } catch (const std::invalid_argument& error) {
      if (prompts.size() == 1) throw;
      fail<std::invalid_argument>("prompts[", index, "]: ", error.what());
    }
  }
  if (reading == Reading::kAtTheEnd) {
    for (auto left = static_cast<int>(requests.size()); const auto& request : requests)
      request->turn.awaited_after = --left;
  }
  model->loop.submit(std::move(requests));
  return streams;
}

TokenIds Engine::tokenize(std::string_view text, bool add_special_tokens,
                          bool split_special_tokens) const {
  const ByteRange everything{0, text.size()};
  const std::span plain_ranges(&everything, split_special_tokens ? 1 : 0);
  return state_->model()->tasks.require_tokenizer().encode(text,
                                                           {add_special_tokens, plain_ranges});
}

TokenIds Engine::tokenize_mixed(std::string_view text,
                                std::span<const std::pair<size_t, size_t>> plain) const {
  std::vector<ByteRange> ranges;
  ranges.reserve(plain.size());
  for (const auto& [begin, end] : plain) ranges.push_back({begin, end});
  return state_->model()->tasks.require_tokenizer().encode(
      text, {.add_special_tokens = false, .plain_ranges = ranges, .split_added_tokens = true});
}

std::string Engine::token_bytes(int32_t id) const {
  const auto model = state_->model();
  model->tasks.check_ids({&id, 1}, "token_bytes");
  const Decoder& decoder = model->tasks.require_tokenizer().decoder();
  return std::string(decoder.bytes_of(id, /*first=*/false, /*skip_special=*/false).value_or(""));
}

std::string Engine::detokenize(std::span<const int32_t> ids, bool skip_special_tokens) const {
  const auto model = state_->model();
  model->tasks.check_ids(ids, "ids");
  return model->tasks.require_tokenizer().decode(ids, skip_special_tokens);
}

std::vector<float> Engine::logits(const Prompt& prompt, const EvaluateOptions& options) {
  return state_->model()->evaluate(prompt, Goal::kLogits, options);
}

std::vector<float> Engine::score(const Prompt& prompt, const EvaluateOptions& options) {
  return state_->model()->evaluate(prompt, Goal::kScore, options);
}

std::vector<DraftLogits> Engine::draft_logits(const Prompt& prompt, const SamplingParams& params) {
  const auto model = state_->model();
  Task task = std::move(model->tasks.generations(prompt, params).front());
  task.keeps_draft_logits = true;
  const auto request = std::make_shared<Request>(std::move(task));
  model->loop.submit({request});
  Stream(std::make_unique<Stream::State>(request)).completion();
  return request->draft_logits();
}

const EngineInfo& Engine::info() const { return state_->info; }

EngineStats Engine::stats() const { return state_->model()->loop.stats(); }

void Engine::close() {
  if (!state_ || state_->guard.forked()) return;
  const std::lock_guard lock(state_->mutex);
  if (state_->loaded) state_->loaded->loop.stop();
  state_->loaded.reset();
}

}  // namespace warpfuse
