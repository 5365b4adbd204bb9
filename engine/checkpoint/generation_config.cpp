#include "checkpoint/generation_config.h"

#include <algorithm>

#include "core/mapped_file.h"

namespace warpfuse {
namespace {

struct OtherDecoding {
  std::string_view key;
  bool (*changes)(const Decoding&);
  std::optional<double> off;  // of a number; anything else is off while null or an empty list
};

bool always(const Decoding& /*decoding*/) { return true; }
bool if_sampling(const Decoding& decoding) { return decoding.samples; }
bool if_greedy(const Decoding& decoding) { return !decoding.samples; }
bool if_eos_stops(const Decoding& decoding) { return decoding.stops_at_eos; }
bool if_one_prompt_token(const Decoding& decoding) { return decoding.prompt_size == 1; }

// What transformers has and warpfuse lacks. Old files spell out every one, as off.
constexpr OtherDecoding kOtherDecodings[] = {
    {"num_beams", always, 1},
    {"no_repeat_ngram_size", always, 0},
    {"encoder_no_repeat_ngram_size", always, 0},
    {"encoder_repetition_penalty", always, 1},
    {"guidance_scale", always, 1},
    {"bad_words_ids", always},
    {"force_words_ids", always},
    {"constraints", always},
    {"begin_suppress_tokens", always},
    {"sequence_bias", always},
    {"forced_eos_token_id", always},
    {"stop_strings", always},
    {"watermarking_config", always},
    {"dola_layers", always},
    {"typical_p", if_sampling, 1},
    {"epsilon_cutoff", if_sampling, 0},
    {"eta_cutoff", if_sampling, 0},
    {"top_h", if_sampling},
    {"penalty_alpha", if_greedy, 0},
    {"min_new_tokens", if_eos_stops, 0},
    {"exponential_decay_length_penalty", if_eos_stops},
    {"forced_bos_token_id", if_one_prompt_token},
};

bool is_on(const Json& value, std::optional<double> off) {
  if (off) return value.value_or(*off) != *off;
  return value && !(value.is_array() && value.items().empty());
}

std::string refusal_of(const Json& value) {
  return value.describe() + ", which is not supported; remove it to generate without it";
}

std::vector<UnsupportedSetting> find_unsupported(const Json& settings) {
  std::vector<UnsupportedSetting> found;
  for (const auto& [key, changes, off] : kOtherDecodings) {
    if (is_on(settings[key], off)) found.push_back({changes, refusal_of(settings[key])});
  }
  if (const Json healing = settings["token_healing"]; healing.value_or(false)) {
    found.push_back({always, refusal_of(healing)});
  }
  // This length counts the prompt, which is never empty.
  if (const int length = settings["min_length"].value_or(0); length > 1) {
    const auto changes = [length](const Decoding& decoding) {
      return decoding.stops_at_eos && decoding.prompt_size < length;
    };
    found.push_back({changes, refusal_of(settings["min_length"])});
  }
  return found;
}

// An id or a list of them. An id outside the vocabulary can never come up, and is left out.
std::vector<int32_t> read_tokens(const Json& ids, int vocab_size) {
  std::vector<int32_t> tokens;
  if (!ids) return tokens;
  for (const Json& id : ids.is_array() ? ids.items() : std::vector{ids}) {
    const int token = id.as<int>();
    if (token >= 0 && token < vocab_size) tokens.push_back(token);
  }
  return tokens;
}

}  // namespace

GenerationDefaults read_generation_defaults(const std::filesystem::path& folder, const Json& config,
                                            int vocab_size) {
  const std::filesystem::path path = folder / "generation_config.json";
  return read_generation_defaults(is_present(path) ? Json::read(path) : config, config, vocab_size);
}

GenerationDefaults read_generation_defaults(const Json& settings, const Json& config,
                                            int vocab_size) {
  const auto tokens = [&](std::string_view key) {
    for (const Json& ids : {settings[key], config[key], config["text_config"][key]}) {
      if (ids) return read_tokens(ids, vocab_size);
    }
    return std::vector<int32_t>{};
  };
  const std::vector<int32_t> suppressed = read_tokens(settings["suppress_tokens"], vocab_size);
  GenerationDefaults defaults{
      .eos_tokens = tokens("eos_token_id"),
      .do_sample = settings["do_sample"].value_or(false),
      .temperature = settings["temperature"].optional<double>(),
      .top_p = settings["top_p"].optional<double>(),
      .min_p = settings["min_p"].optional<double>(),
      .repetition_penalty = settings["repetition_penalty"].optional<double>(),
      .suppressed_tokens = {suppressed.begin(), suppressed.end()},
      .unsupported = find_unsupported(settings),
  };
  if (const auto bos = tokens("bos_token_id"); !bos.empty()) defaults.bos_token = bos.front();
  // Files written for other engines turn top-k off with -1.
  if (settings["top_k"]) defaults.top_k = std::max(settings["top_k"].as<int>(), 0);
  return defaults;
}

}  // namespace warpfuse
