#include "cli/bench_run.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "cli/random_prompts.h"
#include "core/error.h"
#include "runtime/budget.h"
#include "runtime/options.h"
#include "runtime/page_pool.h"

namespace warpfuse::cli {

EngineOptions BenchRun::make_room(EngineOptions options) const {
  options.max_batch = std::max(options.max_batch, batch);
  check_options(options);  // bounds the batch, so that the product below cannot overflow
  const int64_t pool = batch * round_up<int64_t>(context_needed(kMinPromptRows), kPageTokens);
  options.kv_cache_tokens = std::max(options.kv_cache_tokens.value_or(0), pool);
  return options;
}

void BenchRun::prepare(Deployment& deployment) const {
  deployment.pace = {};
  const int64_t context = context_needed(prompt_rows(deployment.config));
  if (context > deployment.info.max_context) {
    fail<std::invalid_argument>("a run takes ", context, " tokens of context, but max_context is ",
                                deployment.info.max_context, "; lower --prompt, --steps or ",
                                "--batch, or raise --max-context if the model allows");
  }
  // Short requests take more states and windows than the same tokens in whole contexts.
  BackendConfig& config = deployment.config;
  const int snapshots = deployment.prefix_cache ? kMaxSnapshots : 0;
  const int64_t pages =
      batch * (pages_of_request(deployment.plan, config, pages_for(context), config.max_rows) +
               int64_t{snapshots} * config.state_pages);
  config.committed_pages = config.pages = std::max(config.pages, static_cast<int>(pages));
  config.slots = std::max(config.slots, batch);
  deployment.info.kv_cache_bytes =
      deployment.device->memory_for(deployment.plan, config).kv_cache_bytes;
}

Completion BenchRun::run(Engine& engine, const BackendConfig& config, uint64_t seed) const {
  SamplingParams each = sampling;
  each.ignore_eos = true;
  if (!each.temperature && !each.top_k && !each.top_p && !each.min_p) each.temperature = 0;
  each.repetition_penalty = each.repetition_penalty.value_or(1);
  each.max_tokens = 1 + steps + head_start(prompt_rows(config));
  std::vector params(batch, each);
  params.back().max_tokens = 1 + steps;

  std::vector<Stream> streams = engine.stream_all(
      random_prompts(batch, prompt_tokens, engine.info().vocab_size, seed), params);
  Completion last = streams.back().completion();
  for (Stream& stream : streams) stream.completion();  // leaves the device idle for the next run
  return last;
}

// The fewest that a step gives to prompts. A recurrent one may leave less than a chunk unused.
int BenchRun::prompt_rows(const BackendConfig& config) const {
  return config.max_rows - batch - (config.state_pages > 0 ? kChunkTokens - 1 : 0);
}

// The first request starts decoding at most this many steps before the last, when a step has at
// least `rows` for prompts.
int64_t BenchRun::head_start(int rows) const {
  return ceil_div<int64_t>(int64_t{batch - 1} * prompt_tokens, rows);
}

// Of a request: its prompt, the token that prefill draws, and a token per step.
int64_t BenchRun::context_needed(int rows) const {
  return head_start(rows) + prompt_tokens + 1 + steps;
}

}  // namespace warpfuse::cli
