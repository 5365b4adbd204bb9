#include "checkpoint/generation_config.h"

#include <algorithm>
#include <array>
#include <limits>
#include <system_error>
#include <utility>

namespace warpfuse {
namespace {

// Ways of decoding that transformers has and warpfuse lacks. Old files spell out every one, so
// the value that turns it off is allowed.
constexpr std::array<std::pair<std::string_view, double>, 10> kNumbersThatMustBeOff = {{
    {"num_beams", 1},
    {"penalty_alpha", 0},
    {"typical_p", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"guidance_scale", 1},
    {"min_length", 0},
    {"min_new_tokens", 0},
}};
constexpr std::array<std::string_view, 10> kKeysThatMustBeEmpty = {
    "bad_words_ids", "suppress_tokens",     "begin_suppress_tokens",
    "sequence_bias", "forced_bos_token_id", "forced_eos_token_id",
    "stop_strings",  "watermarking_config", "exponential_decay_length_penalty",
    "top_h",
};

void refuse_other_decoding(const Json& settings) {
  constexpr std::string_view kRefusal = "which is not supported; remove it to generate without it";
  for (const auto& [key, off] : kNumbersThatMustBeOff) {
    if (settings[key].value_or(off) != off) settings[key].reject(kRefusal);
  }
  for (const std::string_view key : kKeysThatMustBeEmpty) {
    const Json value = settings[key];
    if (value && !(value.is_array() && value.items().empty())) value.reject(kRefusal);
  }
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

std::optional<float> read_number(const Json& value, float lowest, float highest,
                                 std::string_view range) {
  if (!value) return std::nullopt;
  const auto number = value.as<double>();
  const bool in_range = number >= lowest && number <= highest;
  if (!in_range) value.reject("but must be ", range, "; correct the file");
  return static_cast<float>(number);
}

}  // namespace

GenerationDefaults read_generation_defaults(const std::filesystem::path& folder, const Json& config,
                                            int vocab_size) {
  const std::filesystem::path path = folder / "generation_config.json";
  std::error_code ignored;
  const bool has_file = std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
  const Json settings = has_file ? Json::read(path) : config;
  refuse_other_decoding(settings);

  const auto tokens = [&](std::string_view key) {
    return read_tokens(settings[key] ? settings[key] : config[key], vocab_size);
  };
  constexpr float kSmallest = std::numeric_limits<float>::min();
  constexpr float kLargest = std::numeric_limits<float>::max();
  GenerationDefaults defaults{
      .eos_tokens = tokens("eos_token_id"),
      .do_sample = settings["do_sample"].value_or(false),
      .temperature = read_number(settings["temperature"], 0, kLargest, "finite and at least 0"),
      .top_p = read_number(settings["top_p"], 0, 1, "from 0 to 1"),
      .min_p = read_number(settings["min_p"], 0, 1, "from 0 to 1"),
      .repetition_penalty =
          read_number(settings["repetition_penalty"], kSmallest, kLargest, "finite and above 0"),
  };
  if (const auto bos = tokens("bos_token_id"); !bos.empty()) defaults.bos_token = bos.front();
  // Files written for other engines turn top-k off with -1.
  if (settings["top_k"]) defaults.top_k = std::max(settings["top_k"].as<int>(), 0);
  return defaults;
}

}  // namespace warpfuse
