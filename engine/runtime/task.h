// What a caller asked for, once it has been checked and every default is filled in.
#pragma once

#include <warpfuse/engine.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "model/batch.h"
#include "runtime/prefix_index.h"
#include "text/tokenizer.h"

namespace warpfuse {

enum class Goal : uint8_t { kGenerate, kScore, kLogits };

struct Task {
  Goal goal = Goal::kGenerate;
  TokenIds prompt;
  RowKind prompt_kind = RowKind::kPrompt;
  int results = 0;       // the most tokens to generate, or the rows of the prompt to evaluate
  int scored_rows = 0;   // of the prompt, whose results come before the generated tokens
  int skipped_rows = 0;  // of the prompt, before those to evaluate
  int vocab_size = 0;
  bool shares_pages = false;  // through the prefix cache
  CacheSalt salt;
  int most_drafted = 0;  // in a step
  bool keeps_draft_logits = false;

  SamplerSettings sampler;
  std::vector<TokenBias> biases;
  TokenMask mask;
  TokenIds eos_tokens;
  int min_tokens = 0;
  TokenIds banned_early;  // until min_tokens are out
  std::vector<std::string> stop;
  std::shared_ptr<const Tokenizer> tokenizer;  // null for a model without one

  int prompt_size() const { return static_cast<int>(prompt.size()); }

  // How many go through the model. The last generated token does not.
  int rows() const { return first_result_row() + scored_rows + results; }

  int first_result_row() const {
    return goal == Goal::kGenerate ? prompt_size() - 1 - scored_rows : skipped_rows;
  }

  // As Output::target. A row that only wants logits still needs one, or it would sample.
  int32_t target_at(int row) const {
    if (goal == Goal::kScore || row < scored_rows) return prompt[row + 1];
    return goal == Goal::kLogits ? 0 : -1;
  }

  // What need not be computed if the prefix cache has it, when results are wanted from `row` on.
  // The last row always is: a cached page may be written only in the step that is being started,
  // which is soon enough for prompt rows, but not for the generated rows of a replay.
  std::span<const int32_t> reusable_prompt(int row) const {
    return std::span(prompt).first(shares_pages ? std::min(row, prompt_size() - 1) : 0);
  }

  // Whether the draw after `drawn` tokens has another mask than the one before it.
  bool changes_mask_at(int drawn) const {
    return mask || (min_tokens > 0 && (drawn == 0 || drawn == min_tokens));
  }

  // Whether a drafter may need its prompt, for this request or for one that reuses its pages.
  bool feeds_drafter() const { return most_drafted > 0 || shares_pages; }

  // Of the tokens that a step may guess, with draws that all have the mask of its first.
  int most_drafted_after(int drawn) const {
    return std::min(most_drafted,
                    (drawn < min_tokens ? std::min(min_tokens, results) : results) - drawn - 1);
  }

  bool is_eos(int32_t token) const {
    return std::ranges::find(eos_tokens, token) != eos_tokens.end();
  }
};

// Of a request that sets no option. 0 is greedy.
float default_temperature(const GenerationDefaults& defaults);

// Makes the tasks of one engine. Whatever it lets through fits that engine and can run to its end.
struct TaskFactory {
  int vocab_size = 0;
  int max_context = 0;
  int64_t kv_cache_tokens = 0;
  GenerationDefaults defaults;
  std::shared_ptr<const Tokenizer> tokenizer;  // null for a model without one
  bool prefix_cache = false;
  int most_drafted = 0;

  // One for each of params.n.
  std::vector<Task> generations(const Prompt& prompt, const SamplingParams& params) const;
  Task evaluation(const Prompt& prompt, Goal goal, const EvaluateOptions& options) const;

  const Tokenizer& require_tokenizer() const;
  void check_ids(std::span<const int32_t> ids, std::string_view argument) const;

 private:
  Task generation(const Prompt& prompt, const SamplingParams& params) const;
  TokenIds tokens_of(const Prompt& prompt) const;
  int output_limit(int prompt_size, const SamplingParams& params) const;
  void add_stop_tokens(const SamplingParams& params, Task& task) const;
  SamplerSettings sampler_of(const SamplingParams& params) const;
  std::vector<TokenBias> biases_of(const SamplingParams& params) const;
};

}  // namespace warpfuse
