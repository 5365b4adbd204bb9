// Text generation from a Hugging Face checkpoint.
#pragma once

#include <warpfuse/error.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace warpfuse {

std::string_view version();

struct EngineOptions {
  std::string device = "auto";             // "cpu", "cuda" or "cuda:N"
  std::string precision = "auto";          // "fp32", "fp16", "bf16", "int8", "fp8" or "int4"
  std::string dtype = "auto";              // of the activations, which unquantised weights share
  std::string prefill = "auto";            // "exact", or "fp8" or "int8" for a prompt's activations
  std::string kv_cache_dtype = "auto";     // the activations' type, or "fp8" for a byte an element
  std::optional<int> max_context;          // prompt plus output tokens of one request
  int max_batch = 256;                     // requests decoded together; the rest queue
  std::optional<int64_t> kv_cache_tokens;  // unset, the cache grows with use
  std::optional<int> threads;

  // Hears of a fallback or of a default that shrank. Unset, the text goes to standard error.
  std::function<void(const std::string&)> warn;
  // Called often, on the calling thread, while the constructor loads. It may throw to give up.
  std::function<void()> poll;

  std::optional<int> group_size;  // quantised weights per scale: 32, 64 or 128
  bool prefix_cache = true;       // reuse the pages of earlier prompts
  std::optional<int> speculate;   // the most tokens to draft in a step; unset, as many as pay
  // The folder of a PEFT LoRA adapter, which is merged into the weights as they load.
  std::optional<std::string> adapter;
  // The path of a smaller model with the same tokenizer, or of a DFlash or DSpark drafter. Without
  // one, drafts come from the model's MTP head, or else from lookup in the context.
  std::optional<std::string> draft_model;
};

// Called before each draw with the tokens generated so far. It sets bit `id % 32` of
// `allowed[id / 32]` for each token that may come next. If it sets none, the request stops; if it
// throws, the request fails. It must not call the engine. It runs on one of the engine's threads,
// perhaps while the masks of other requests do.
using TokenMask = std::function<void(std::span<const int32_t> output, std::span<uint32_t> allowed)>;

// Unset values come from the model's generation_config.json. Without a temperature, top_k, top_p,
// min_p or an n above 1 turns sampling on, at the model's temperature or else 1.
struct SamplingParams {
  std::optional<int> max_tokens;  // unset: 256, or up to the context's end
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::map<int32_t, float> logit_bias;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  bool ignore_eos = false;
  std::optional<int> logprobs;   // alternatives per token, 0 to 20
  bool prompt_logprobs = false;  // scores the prompt too, and so bypasses the prefix cache
  TokenMask mask;                // each request gets its own copy
  std::string cache_salt;        // requests share cached pages only if their salts are equal
  int n = 1;                     // requests that stream_all makes of a prompt; the ith has seed + i
  // Until so many are out, no token that would end the output is drawn and no stop string counts.
  int min_tokens = 0;
  std::vector<int32_t> stop_token_ids;  // end the output as an EOS token does, even with ignore_eos
};

using TokenIds = std::vector<int32_t>;
using Prompt = std::variant<std::string, TokenIds>;
using TopLogprobs = std::vector<std::pair<int32_t, float>>;  // the best first

enum class FinishReason : uint8_t { kStop, kLength, kCancelled };

std::string_view name_of(FinishReason reason);

// What a request produced since the event before.
struct Event {
  std::string text;  // whole UTF-8 characters; may be empty
  TokenIds token_ids;
  std::vector<float> logprobs;
  std::vector<TopLogprobs> top_logprobs;
  // Only in the first event: as in Completion.
  std::vector<float> prompt_logprobs;
  std::vector<TopLogprobs> prompt_top_logprobs;
};

struct Completion {
  std::string text;
  TokenIds token_ids;
  FinishReason finish_reason = FinishReason::kLength;
  int prompt_tokens = 0;
  int cached_tokens = 0;
  std::vector<float> logprobs;
  std::vector<TopLogprobs> top_logprobs;
  double time_to_first_token = 0;      // seconds from the call
  double total_time = 0;               // seconds from the call to the last token
  int speculated_tokens = 0;           // of the output, which were drafted and needed no step
  std::vector<float> prompt_logprobs;  // of each token but the first
  std::vector<TopLogprobs> prompt_top_logprobs;
  int drafted_tokens = 0;  // right or wrong
};

// What a drafter drew one token from.
struct DraftLogits {
  int anchor = 0;  // the position of the token that its draft follows
  int index = 0;   // within the draft
  std::vector<float> logits;
};

struct EngineInfo {
  std::string device;
  std::string device_description;
  std::string family;
  std::string precision;  // of the layers' weights
  size_t weight_bytes = 0;
  size_t kv_cache_bytes = 0;  // at its limit, as is kv_cache_tokens
  size_t scratch_bytes = 0;
  int64_t kv_cache_tokens = 0;
  int max_context = 0;
  int max_batch = 0;
  int vocab_size = 0;
  bool has_tokenizer = false;       // without one, prompts are token ids and all text is empty
  std::string dtype;                // of the activations
  std::optional<int> group_size;    // unset for unquantised weights
  double bits_per_weight = 0;       // in the layers, scales included
  std::string prefill;              // "exact", or what prompts quantise activations to
  size_t prefill_weight_bytes = 0;  // of a second copy for prompts; weight_bytes includes it
  TokenIds eos_token_ids;
  std::string kv_cache_dtype;     // `dtype`, or "fp8"
  float default_temperature = 0;  // of a request that sets no option; 0 is greedy
  std::string drafter;            // "none", "lookup", "model", "mtp", "dflash" or "dspark"
};

// What an engine was doing between its last two steps.
struct EngineStats {
  int running = 0;
  int waiting = 0;                        // a cancelled request counts until its turn comes
  int64_t kv_cache_tokens_used = 0;       // in the pages that running requests hold
  int64_t kv_cache_tokens_allocated = 0;  // in the pages that have memory
  // Since the load.
  int64_t preemptions = 0;
  int64_t drafted_tokens = 0;
  int64_t speculated_tokens = 0;  // of those, which were right
};

// A running request. Destroying it cancels the request.
class Stream {
 public:
  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  ~Stream();

  // Waits for the next token. Empty once the request has ended; throws if it failed.
  std::optional<Event> next();
  // As next(), but the event has every token that is ready.
  std::optional<Event> next_all();
  // True as soon as next() would not block.
  bool wait_for_event(std::chrono::milliseconds timeout);
  // True as soon as completion() would not block.
  bool wait_for_end(std::chrono::milliseconds timeout);
  // Waits for the end, and gives everything from the first token on.
  Completion completion();
  // May be called from any thread.
  void cancel();
  // Has `wake` called after each token and at the end, for callers who cannot block. It runs on any
  // thread and holds up the engine, so it must only signal, and never throw or call this stream.
  void notify(std::function<void()> wake);

 private:
  friend class Engine;
  struct State;
  explicit Stream(std::unique_ptr<State> state);
  std::optional<Event> take(size_t most_tokens);
  std::unique_ptr<State> state_;
};

struct EvaluateOptions {
  bool decode_path = false;  // run the tokens through the decode kernels, not through prefill
  // Called often, on the calling thread. It may throw to give up.
  std::function<void()> poll;
  // For score(): the first token to score. The pages before it go through the prefix cache.
  std::optional<int> start;
  std::string cache_salt;  // as in SamplingParams
};

// Asks for random weights at a real model's shape, such as "llama-3.1-8b", for benchmarks.
struct RandomShape {
  std::string name;
};

// When the caller of stream_all() wants the tokens. If only at the end, the engine runs the call's
// prompts before it decodes any of them, which takes less time in all.
enum class Reading : uint8_t { kAsTheyCome, kAtTheEnd };

struct Deployment;

// Every method may be called from many threads, whose requests then share a batch.
class Engine {
 public:
  // `model` is a folder, a .safetensors file with its config beside it, a GGUF file, or the folder
  // of an adapter that names its base's folder.
  explicit Engine(const std::filesystem::path& model, const EngineOptions& options = {});
  explicit Engine(const RandomShape& shape, const EngineOptions& options = {});
  // For warpfuse's own tools, which choose the device and the weights themselves.
  explicit Engine(const Deployment& deployment);
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  std::string generate(const Prompt& prompt, const SamplingParams& params = {});
  Completion complete(const Prompt& prompt, const SamplingParams& params = {});
  Stream stream(const Prompt& prompt, const SamplingParams& params = {});
  // Checks all prompts, then queues them together. `params` has one entry, or one per prompt.
  // A prompt's `n` streams follow each other.
  std::vector<Stream> stream_all(std::span<const Prompt> prompts,
                                 std::span<const SamplingParams> params,
                                 Reading reading = Reading::kAsTheyCome);

  TokenIds tokenize(std::string_view text, bool add_special_tokens = true,
                    bool split_special_tokens = false) const;
  // For a rendered template. It adds no special token, and matches no added token that overlaps
  // one of the `plain` ranges of bytes, each from its first to one past its last.
  TokenIds tokenize_mixed(std::string_view text,
                          std::span<const std::pair<size_t, size_t>> plain) const;
  // What a token spells in the middle of a text. It need not be whole characters.
  std::string token_bytes(int32_t id) const;
  std::string detokenize(std::span<const int32_t> ids, bool skip_special_tokens = true) const;

  // [tokens, vocab_size]
  std::vector<float> logits(const Prompt& prompt, const EvaluateOptions& options = {});
  // [tokens - start]: the log-probability of each token given those before it. Unset, start is 1.
  std::vector<float> score(const Prompt& prompt, const EvaluateOptions& options = {});

  // For checking a trained drafter: its logits for each token that it drafts in one request.
  std::vector<DraftLogits> draft_logits(const Prompt& prompt, const SamplingParams& params = {});

  const EngineInfo& info() const;
  // Throws if the engine has failed or is closed.
  EngineStats stats() const;

  // Returns all memory. Unfinished requests and later calls throw, except info() and close().
  void close();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warpfuse
