// A device without a model, which a test can script, pause and break.
#pragma once

#include <warpfuse/engine.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <limits>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "runtime/deployment.h"

namespace warpfuse {

inline const TokenIds kPrompt = {5, 6, 7};

// Its steps run only when they are collected, which is as late as a GPU may run them. Its cache
// holds token ids, and a row's result is a function of all that its page table leads to. It fails
// the test if a slot or a page changes hands while a step in flight still uses it, or if its cache
// groups disagree. A recurrent state is a hash of the tokens that it absorbed, which must be
// those in the cache. A penalty adds the number of earlier draws to each.
struct FakeModel {
  static constexpr int kVocabSize = 300;
  static constexpr int kMaxPositions = 4096;
  static constexpr size_t kWeightBytes = 1'000'000;
  static constexpr size_t kDrafterBytes = 500'000;
  static constexpr size_t kPageBytes = 10'000;
  static constexpr size_t kCopyBytes = 1000;  // of each Linear's prompt copy
  static constexpr int32_t kOverflow = -1;    // from `next_token`: the logits are not finite
  static constexpr int kUnlimited = std::numeric_limits<int>::max();

  struct StepRows {
    int prompt = 0;
    int generated = 0;
  };

  static int32_t hash_of(std::span<const int32_t> sequence);
  // What a sequence is continued with when `next_token` is left as it is.
  static TokenIds continuation(TokenIds prompt, int tokens);

  // Set these before making an engine.
  std::function<int32_t(std::span<const int32_t>)> next_token = hash_of;
  std::string device_name = "cpu";
  bool asynchronous = true;
  bool quantizes_inputs = true;
  bool has_bf16 = true;
  std::optional<std::string> lacks;
  bool runs_drafters = true;
  size_t free_bytes = size_t{1} << 30;
  DType stored_dtype = DType::kF32;
  std::vector<int> windows;  // of a layer each
  int state_pages = 0;
  std::optional<int> speculate = 0;  // where the options leave it unset; auto follows the clock
  GenerationDefaults generation;
  std::shared_ptr<const Tokenizer> tokenizer;
  int polls = 0;  // during a load

  std::atomic<int> most_pages = kUnlimited;  // to which the pool can grow for now
  std::atomic<int> refusals = 0;             // of growth

  // This object must outlive all three.
  std::unique_ptr<Device> device();
  Deployment deployment(EngineOptions options = {});
  Engine engine(const EngineOptions& options = {}) { return Engine(deployment(options)); }

  // Lets `steps` be collected in all, and holds the loop in the next collect().
  void allow_steps(int steps);
  void wait_until_held();

  // What the back end saw. Read these while the loop is held or after the requests have ended.
  std::mutex mutex;
  std::condition_variable changed;
  int allowed_steps = kUnlimited;
  bool held = false;
  bool loaded = false;
  int submitted_steps = 0;
  int collected_steps = 0;
  int most_in_flight = 0;
  int most_segments = 0;
  int snapshots = 0;
  int replayed_guesses = 0;
  std::vector<StepRows> step_rows;
  TokenIds last_prompt;
  SamplerSettings last_sampler;
  std::vector<TokenBias> last_biases;
};

// A row's logits are 0, 1, 2... plus its next token, and a target scores minus their distance.
inline float fake_score(int32_t next_token, int32_t target) {
  return -static_cast<float>(std::abs(next_token - target));
}

// `size` ids that differ with `seed`.
TokenIds some_tokens(int size, int seed = 0);

}  // namespace warpfuse
