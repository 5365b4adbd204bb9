#include "runtime/option_table.h"

namespace warpfuse {

// clang-format off
OptionTable<EngineOptions> engine_options() {
  using E = EngineOptions;
  static constexpr Option<E> kTable[] = {
    {"adapter", &E::adapter, "ADAPTER", "a PEFT LoRA adapter, to merge into the weights"},
    {"device", &E::device, "DEVICE", "auto, cpu, cuda or cuda:N"},
    {"precision", &E::precision, "PRECISION", "of the weights: fp32, fp16, bf16, int8, fp8 or int4"},
    {"dtype", &E::dtype, "DTYPE", "of the activations, which unquantised weights share"},
    {"group_size", &E::group_size, "N", "quantised weights per scale: 32, 64 or 128"},
    {"prefill", &E::prefill, "MODE", "exact, or fp8 or int8 to quantise a prompt's activations"},
    {"kv_cache_dtype", &E::kv_cache_dtype, "DTYPE", "auto, which follows the activations, or fp8"},
    {"max_context", &E::max_context, "N", "prompt plus output tokens of one request"},
    {"max_batch", &E::max_batch, "N", "requests decoded together"},
    {"kv_cache_tokens", &E::kv_cache_tokens, "N", "size of the KV cache that all requests share (it grows with use)"},
    {"prefix_cache", &E::prefix_cache, "", "reuse the pages of earlier prompts"},
    {"speculate", &E::speculate, "N", "the most tokens to draft in a step; 0 is off, and auto is as many as pay", /*unset_is_auto=*/true},
    {"draft_model", &E::draft_model, "MODEL", "a smaller model with the same tokenizer, or a DFlash or DSpark drafter"},
    {"threads", &E::threads, "N", "for the CPU (the cores that this process may use)"},
  };
  return kTable;
}

OptionTable<SamplingParams> sampling_options() {
  using S = SamplingParams;
  static constexpr Option<S> kTable[] = {
    {"temperature", &S::temperature, "T", "0 is greedy"},
    {"top_k", &S::top_k, "K", "keep the K likeliest tokens; 0 keeps all"},
    {"top_p", &S::top_p, "P", "keep the likeliest tokens that hold P of the probability"},
    {"min_p", &S::min_p, "P", "keep tokens at least P times as likely as the best"},
    {"repetition_penalty", &S::repetition_penalty, "X", "on tokens in the prompt or the output; 1 is off"},
    {"presence_penalty", &S::presence_penalty, "X", "subtracted from tokens already generated"},
    {"frequency_penalty", &S::frequency_penalty, "X", "subtracted for each time a token was generated"},
    {"logit_bias", &S::logit_bias, "ID=BIAS", "add to a logit, -inf to ban; may be repeated"},
    {"seed", &S::seed, "N", "make the draws repeatable"},
    {"logprobs", &S::logprobs, "K", "log-probabilities with K alternatives, for generate --json"},
    {"cache_salt", &S::cache_salt, "TEXT", "share cached pages only with requests that give it too"},
  };
  return kTable;
}

OptionTable<SamplingParams> stopping_options() {
  using S = SamplingParams;
  static constexpr Option<S> kTable[] = {
    {"max_tokens", &S::max_tokens, "N", "the most tokens to generate (256, or a whole reply in chat)"},
    {"min_tokens", &S::min_tokens, "N", "the fewest tokens before a stop token or text may end the output"},
    {"stop", &S::stop, "TEXT", "end before this text; may be repeated"},
    {"stop_token_ids", &S::stop_token_ids, "ID", "end at this token; may be repeated"},
    {"ignore_eos", &S::ignore_eos, "", "carry on past the end-of-sequence token"},
  };
  return kTable;
}

OptionTable<SamplingParams> result_options() {
  using S = SamplingParams;
  static constexpr Option<S> kTable[] = {
    {"n", &S::n, "N", "results, of which the ith has the seed plus i"},
    {"prompt_logprobs", &S::prompt_logprobs, "", "score the prompt too, for --json"},
  };
  return kTable;
}
// clang-format on

}  // namespace warpfuse
