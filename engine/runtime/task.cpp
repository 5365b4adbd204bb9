#include "runtime/task.h"

#include <cmath>
#include <iterator>
#include <limits>
#include <random>
#include <stdexcept>

#include "core/error.h"
#include "core/host_limits.h"
#include "core/utf8.h"
#include "model/token_mask.h"

namespace warpfuse {
namespace {

using std::invalid_argument;

constexpr std::string_view kGiveTokenizer =
    "give a GGUF file that has a vocabulary, or a safetensors folder with a tokenizer.json";

constexpr int kDefaultMaxTokens = 256;
constexpr int kMaxResults = 65536;  // of a prompt

// Far beyond any useful value, yet small enough that a biased and penalised logit stays finite.
constexpr float kMaxPenalty = 1e6F;
constexpr float kMaxBias = 1e20F;

// The values that a sampling option may take, both ends included.
template <class Number>
struct Range {
  std::string_view option;
  Number low;
  Number high = std::numeric_limits<Number>::max();

  template <class Exception = invalid_argument>
  Number check(Number value, std::string_view origin = "") const {
    if (value >= low && value <= high) return value;
    if (high == std::numeric_limits<Number>::max()) {
      fail<Exception>(option, " must be ", std::isfinite(value) ? "" : "finite and ", low,
                      " or more, but is ", value, origin);
    }
    fail<Exception>(option, " must be from ", low, " to ", high, ", but is ", value, origin);
  }

  Number choose(std::optional<Number> given, std::optional<Number> stored, Number off) const {
    if (given) return check(*given);
    return check<ModelError>(stored.value_or(off),
                             " in generation_config.json; pass a value to override it");
  }
};

uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

// For a request that gives no temperature. Options that mean nothing to greedy decoding ask for
// sampling.
float implied_temperature(const SamplingParams& params, const GenerationDefaults& defaults) {
  const bool samples = params.top_k || params.top_p || params.min_p || params.n > 1;
  if (!samples) return default_temperature(defaults);
  const float stored = defaults.temperature.value_or(0);
  return stored == 0 ? 1 : stored;
}

void refuse_unsupported(std::span<const UnsupportedSetting> settings, const Task& task) {
  const Decoding decoding{.samples = task.sampler.temperature > 0,
                          .stops_at_eos = !task.eos_tokens.empty(),
                          .prompt_size = task.prompt_size()};
  for (const UnsupportedSetting& setting : settings) {
    if (setting.changes(decoding)) throw ModelError(setting.refusal);
  }
}

// A special token gives no text, so a stop string that spells one must be met as a token.
std::optional<int32_t> special_token_spelled(const std::string& text, const Tokenizer& tokenizer) {
  if (utf8::valid_size(text) != text.size()) return std::nullopt;
  const TokenIds ids = tokenizer.encode(text, {.add_special_tokens = false});
  const bool is_special = ids.size() == 1 &&
                          tokenizer.decode(ids, /*skip_special_tokens=*/true).empty() &&
                          tokenizer.decode(ids, /*skip_special_tokens=*/false) == text;
  return is_special ? std::optional(ids.front()) : std::nullopt;
}

// The system would grant the memory, and then kill the process for writing to it.
void check_room_for_logits(const Task& task) {
  const size_t needed = task.prompt.size() * task.vocab_size * sizeof(float);
  if (const size_t free = available_host_bytes(); needed > free) {
    fail<DeviceError>("the logits of ", task.prompt.size(), " tokens need ", needed,
                      " bytes of host memory, and ", free, " are free; shorten the prompt, or use ",
                      "score, which keeps one number per token");
  }
}

}  // namespace

float default_temperature(const GenerationDefaults& defaults) {
  return defaults.do_sample ? defaults.temperature.value_or(1) : 0;
}

std::vector<Task> TaskFactory::generations(const Prompt& prompt,
                                           const SamplingParams& params) const {
  const int count = Range<int>{"n", 1, kMaxResults}.check(params.n);
  std::vector<Task> tasks(count, generation(prompt, params));
  for (int index = 0; index < count; ++index) tasks[index].sampler.seed += index;
  return tasks;
}

Task TaskFactory::generation(const Prompt& prompt, const SamplingParams& params) const {
  Task task{
      .prompt = tokens_of(prompt),
      .vocab_size = vocab_size,
      .shares_pages = prefix_cache && !params.prompt_logprobs,
      .salt = std::make_shared<const std::string>(params.cache_salt),
      .sampler = sampler_of(params),
      .biases = biases_of(params),
      .eos_tokens = params.ignore_eos ? TokenIds{} : defaults.eos_tokens,
      .stop = params.stop,
      .tokenizer = tokenizer,
  };
  if (!task.stop.empty() && !tokenizer) {
    fail<invalid_argument>("stop strings need text, but the model has no tokenizer; ",
                           "leave out stop, or ", kGiveTokenizer);
  }
  if (task.prompt.empty()) {
    const int32_t bos = defaults.bos_token.value_or(-1);
    if (bos < 0 || bos >= vocab_size) {
      fail<invalid_argument>("the prompt is empty and the model has no bos_token_id to start ",
                             "from; give at least one token");
    }
    task.prompt = {bos};
  }
  if (!params.mask) task.most_drafted = most_drafted;  // a mask is known for one draw only
  if (params.prompt_logprobs) task.scored_rows = task.prompt_size() - 1;
  task.results = output_limit(task.prompt_size(), params);
  if (task.results > 0) {
    refuse_unsupported(defaults.unsupported, task);
    task.mask = params.mask;
  }
  add_stop_tokens(params, task);
  return task;
}

void TaskFactory::add_stop_tokens(const SamplingParams& params, Task& task) const {
  check_ids(params.stop_token_ids, "stop_token_ids");
  std::ranges::copy(params.stop_token_ids, std::back_inserter(task.eos_tokens));
  for (const std::string& stop : task.stop) {
    if (const auto id = special_token_spelled(stop, *tokenizer)) task.eos_tokens.push_back(*id);
  }
  task.min_tokens = params.min_tokens;
  task.banned_early = task.eos_tokens;
  if (params.ignore_eos)
    std::ranges::copy(defaults.eos_tokens, std::back_inserter(task.banned_early));
}

Task TaskFactory::evaluation(const Prompt& prompt, Goal goal,
                             const EvaluateOptions& options) const {
  Task task{
      .goal = goal,
      .prompt = tokens_of(prompt),
      .prompt_kind = options.decode_path ? RowKind::kGenerated : RowKind::kPrompt,
      .vocab_size = vocab_size,
      .shares_pages = prefix_cache && options.start && !options.decode_path,
      .salt = std::make_shared<const std::string>(options.cache_salt),
  };
  if (task.prompt.empty()) fail<invalid_argument>("the prompt is empty; give at least one token");
  if (options.start) {
    if (goal != Goal::kScore) fail<invalid_argument>("start is for score; leave it unset");
    task.skipped_rows = Range<int>{"start", 1, task.prompt_size()}.check(*options.start) - 1;
  }
  task.results = task.prompt_size() - task.skipped_rows - (goal == Goal::kScore ? 1 : 0);
  if (goal == Goal::kLogits) check_room_for_logits(task);
  return task;
}

const Tokenizer& TaskFactory::require_tokenizer() const {
  if (tokenizer) return *tokenizer;
  fail<ModelError>("the model has no tokenizer, so it cannot read or write text; ",
                   "use token ids, or ", kGiveTokenizer);
}

void TaskFactory::check_ids(std::span<const int32_t> ids, std::string_view argument) const {
  for (const int32_t id : ids) {
    if (id >= 0 && id < vocab_size) continue;
    fail<invalid_argument>(argument, " has the token id ", id, ", which is out of range: the ",
                           "model's vocabulary has ids from 0 to ", vocab_size - 1);
  }
}

TokenIds TaskFactory::tokens_of(const Prompt& prompt) const {
  const auto* text = std::get_if<std::string>(&prompt);
  TokenIds ids = text ? require_tokenizer().encode(*text) : std::get<TokenIds>(prompt);
  check_ids(ids, "the prompt");
  if (std::ssize(ids) > max_context) {
    fail<invalid_argument>("the prompt has ", ids.size(), " tokens, but max_context is ",
                           max_context, "; shorten it, or raise max_context if the model allows");
  }
  if (std::ssize(ids) > kv_cache_tokens) {
    fail<invalid_argument>("the prompt has ", ids.size(), " tokens, but kv_cache_tokens is ",
                           kv_cache_tokens, "; shorten it or raise kv_cache_tokens");
  }
  return ids;
}

int TaskFactory::output_limit(int prompt_size, const SamplingParams& params) const {
  const std::optional<int> max_tokens = params.max_tokens;
  Range<int>{"max_tokens", 0}.check(max_tokens.value_or(0));
  const int fewest = Range<int>{"min_tokens", 0}.check(params.min_tokens);
  if (max_tokens && fewest > *max_tokens) {
    fail<invalid_argument>("min_tokens is ", fewest, ", which is more than max_tokens, ",
                           *max_tokens, "; lower it");
  }
  if (max_tokens == 0) return 0;
  if (prompt_size == max_context) {
    fail<invalid_argument>("the prompt has ", prompt_size, " tokens, which fills max_context and ",
                           "leaves no room for output; shorten it, or raise max_context if the ",
                           "model allows");
  }
  const int wanted =
      std::min(max_tokens.value_or(std::max(kDefaultMaxTokens, fewest)), max_context - prompt_size);
  const int64_t room = kv_cache_tokens - prompt_size;
  if (wanted <= room) return wanted;
  if (!max_tokens && room > 0) return static_cast<int>(room);
  fail<invalid_argument>("a prompt of ", prompt_size, " tokens with ", wanted, " of output can ",
                         "never fit, because kv_cache_tokens is ", kv_cache_tokens,
                         "; lower max_tokens, shorten the prompt or raise kv_cache_tokens");
}

SamplerSettings TaskFactory::sampler_of(const SamplingParams& params) const {
  using Real = Range<float>;
  const float stored_temperature = implied_temperature(params, defaults);
  SamplerSettings sampler{
      .temperature = Real{"temperature", 0}.choose(params.temperature, stored_temperature, 0),
      .top_k = Range<int>{"top_k", 0}.choose(params.top_k, defaults.top_k, 0),
      .top_p = Real{"top_p", 0, 1}.choose(params.top_p, defaults.top_p, 1),
      .min_p = Real{"min_p", 0, 1}.choose(params.min_p, defaults.min_p, 0),
      .repetition_penalty = Real{"repetition_penalty", 1 / kMaxPenalty, kMaxPenalty}.choose(
          params.repetition_penalty, defaults.repetition_penalty, 1),
      .presence_penalty =
          Real{"presence_penalty", -kMaxPenalty, kMaxPenalty}.check(params.presence_penalty),
      .frequency_penalty =
          Real{"frequency_penalty", -kMaxPenalty, kMaxPenalty}.check(params.frequency_penalty),
  };
  if (!std::isnormal(sampler.temperature)) sampler.temperature = 0;
  if (sampler.top_k >= vocab_size) sampler.top_k = 0;
  if (sampler.temperature > 0) sampler.seed = params.seed ? *params.seed : fresh_seed();
  if (params.logprobs) {
    sampler.logprobs = Range<int>{"logprobs", 0, kMaxTopLogprobs}.check(*params.logprobs);
  }
  return sampler;
}

std::vector<TokenBias> TaskFactory::biases_of(const SamplingParams& params) const {
  std::vector<TokenBias> biases;
  for (const auto& [token, bias] : params.logit_bias) {
    check_ids({&token, 1}, "logit_bias");
    if (std::isnan(bias) || bias > kMaxBias) {
      fail<invalid_argument>("logit_bias of token ", token, " must be a number up to ", kMaxBias,
                             ", or minus infinity to ban the token, but is ", bias);
    }
    biases.push_back({token, bias < -kMaxBias ? kBanned : bias});
  }
  for (const int32_t token : defaults.suppressed_tokens) {
    if (!params.logit_bias.contains(token)) biases.push_back({token, kBanned});
  }
  if (std::ranges::count(biases, kBanned, &TokenBias::bias) == vocab_size) {
    fail<invalid_argument>("logit_bias bans every token; leave at least one");
  }
  return biases;
}

}  // namespace warpfuse
