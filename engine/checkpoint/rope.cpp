// A frequency is multiplied by positions up to 10^5, so its last bit shows in the logits. Each step
// here therefore rounds where transformers does: settings are combined as doubles, anything per
// frequency is a float, and a number over a tensor is the tensor's reciprocal times that number.
#include "checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>
#include <set>
#include <string>

#include "checkpoint/config.h"

namespace warpfuse {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

float to_float(double value) { return static_cast<float>(value); }

Json either(const Json& first, const Json& second) { return first ? first : second; }

// "rope_scaling" and "rope_parameters" as one block, since model cards say to add the first to a
// config that may have the second. It keeps track of the keys that were read.
class RopeBlock {
 public:
  explicit RopeBlock(const Json& config)
      : block_(config[config["rope_scaling"].size() > 0 ? "rope_scaling" : "rope_parameters"]) {
    for (const auto& [key, value] : config["rope_scaling"].members()) add(key, value);
    const bool is_scaled = values_.contains("rope_type");
    for (const auto& [key, value] : config["rope_parameters"].members()) {
      const bool is_default = value.is_string() && value.as<std::string>() == "default";
      if (!is_scaled || !is_default) add(key, value);
    }
  }

  const Json& json() const { return block_; }

  Json operator[](const std::string& key) {
    read_.insert(key);
    return values_.contains(key) ? values_.at(key) : block_[key];
  }

  // A setting that stands both here and at `other` must have one value.
  void add(const std::string& key, const Json& other) {
    if (!other) return;
    const Json& first = values_.emplace(key == "type" ? "rope_type" : key, other).first->second;
    if (first != other) first.reject("but ", other.describe(), "; remove one of the two");
  }

  // A factor of 1 changes nothing, whatever it would multiply.
  void refuse_unread() const {
    for (const auto& [key, value] : values_) {
      const bool is_factor = key.ends_with("factor") && !value.is_array();
      if (read_.contains(key) || (is_factor && value.as<double>() == 1)) continue;
      value.reject("which is not supported beside the other RoPE settings; remove it to run ",
                   "the model without it");
    }
  }

 private:
  Json block_;
  std::map<std::string, Json> values_;
  std::set<std::string> read_;
};

struct RopeSettings {
  RopeBlock& parameters;
  int head_size = 0;
  double theta = 0;
  int max_positions = 0;
  double trained_positions = 0;  // the context before it was stretched

  int pairs() const { return head_size / 2; }

  // Positions per radian of one pair.
  float period(int pair) const {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(head_size);
    return to_float(std::pow(double{to_float(theta)}, double{exponent}));
  }
};

Rope default_rope(const RopeSettings& settings) {
  Rope rope;
  for (int pair = 0; pair < settings.pairs(); ++pair) {
    rope.inverse_frequencies.push_back(1 / settings.period(pair));
  }
  return rope;
}

Rope linear_rope(const RopeSettings& settings) {
  const float factor = to_float(read_positive(settings.parameters["factor"]));
  Rope rope = default_rope(settings);
  for (float& frequency : rope.inverse_frequencies) frequency /= factor;
  return rope;
}

// Slows the pairs that turned less than `low` times in training, keeps those that turned more than
// `high` times, and blends the ones between.
Rope llama3_rope(const RopeSettings& settings) {
  const float factor = to_float(read_positive(settings.parameters["factor"]));
  const double low = read_positive(settings.parameters["low_freq_factor"]);
  const double high = read_positive(settings.parameters["high_freq_factor"]);
  Rope rope = default_rope(settings);
  for (float& frequency : rope.inverse_frequencies) {
    const float wavelength = 1 / frequency * to_float(kTurn);
    if (wavelength > to_float(settings.trained_positions / low)) {
      frequency /= factor;
    } else if (wavelength >= to_float(settings.trained_positions / high)) {
      const float turns = 1 / wavelength * to_float(settings.trained_positions);
      const float kept = (turns - to_float(low)) / to_float(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
  return rope;
}

double yarn_factor(const RopeSettings& settings) {
  return read_positive(settings.parameters["factor"],
                       settings.max_positions / settings.trained_positions);
}

// "attn_factor" multiplies the usual magnitude, as in YaRN's own code and vLLM. transformers lacks
// it.
double yarn_magnitude(RopeBlock& parameters, double factor) {
  const auto growth = [&](double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
  };
  const double above = parameters["mscale"].value_or(0.0);
  const double below = parameters["mscale_all_dim"].value_or(0.0);
  if (const Json stated = parameters["attention_factor"]) return read_positive(stated);
  const double multiple = read_positive(parameters["attn_factor"], 1);
  if (above != 0 && below != 0) return growth(above) / growth(below) * multiple;
  if (below != 0 || (above != 0 && above != 1)) {
    parameters[below != 0 ? "mscale_all_dim" : "mscale"].reject(
        "but \"mscale\" and \"mscale_all_dim\" work only as a pair; give both, or neither");
  }
  return growth(1) * multiple;
}

// Like llama3, but the blend is linear in the pair's index, and attention is sharpened.
Rope yarn_rope(const RopeSettings& settings) {
  RopeBlock& parameters = settings.parameters;
  const auto pair_that_turns = [&](double turns) {
    return settings.head_size * std::log(settings.trained_positions / (turns * kTurn)) /
           (2 * std::log(settings.theta));
  };
  double first = pair_that_turns(read_positive(parameters["beta_fast"], 32));
  double last = pair_that_turns(read_positive(parameters["beta_slow"], 1));
  if (parameters["truncate"].value_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, settings.head_size - 1.0);
  if (first == last) last += 0.001;

  const double factor = yarn_factor(settings);
  Rope rope{.magnitude = to_float(yarn_magnitude(parameters, factor))};
  for (int pair = 0; pair < settings.pairs(); ++pair) {
    const float ramp = (static_cast<float>(pair) - to_float(first)) / to_float(last - first);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    const float original = 1 / settings.period(pair);
    const float slowed = 1 / (to_float(factor) * settings.period(pair));
    rope.inverse_frequencies.push_back(slowed * (1 - kept) + original * kept);
  }
  return rope;
}

// Model cards switch YaRN on without raising "max_position_embeddings".
int yarn_positions(const RopeSettings& settings) {
  return static_cast<int>(std::clamp<double>(settings.trained_positions * yarn_factor(settings),
                                             settings.max_positions,
                                             std::numeric_limits<int>::max()));
}

void refuse_other_rotations(const Json& config, RopeBlock& parameters) {
  const Json share = either(parameters["partial_rotary_factor"], config["partial_rotary_factor"]);
  if (share.value_or(1.0) != 1) {
    share.reject("which is not supported; use a model that rotates the whole head");
  }
  if (config["rope_interleaved"].value_or(false)) {
    config["rope_interleaved"].reject("which is not supported; use a model without it");
  }
  for (const char* key : {"full_attention", "sliding_attention", "mrope_section"}) {
    if (parameters[key]) {
      parameters[key].reject("which is not supported; use a model with one RoPE for all layers");
    }
  }
}

RopeReading scale_rope(const RopeSettings& settings) {
  const Json type = settings.parameters["rope_type"];
  if (!type && settings.parameters["factor"])
    type.reject("but a factor needs one; correct the file");
  const auto name = type.value_or<std::string>("default");
  if (name == "default") return {default_rope(settings), settings.max_positions};
  if (name == "linear") return {linear_rope(settings), settings.max_positions};
  if (name == "llama3") return {llama3_rope(settings), settings.max_positions};
  if (name == "yarn") return {yarn_rope(settings), yarn_positions(settings)};
  type.reject("which is not supported; use a model with default, linear, llama3 or yarn RoPE");
}

}  // namespace

RopeReading read_rope(const Json& config, int head_size, int max_positions, double default_theta) {
  const std::string trained = "original_max_position_embeddings";
  RopeBlock parameters(config);
  parameters.add(trained, config[trained]);
  // Beside "rope_scaling", transformers would take the top level's theta and not the block's.
  if (config["rope_scaling"].size() > 0 && !config["rope_scaling"]["rope_theta"]) {
    parameters.add("rope_theta", config["rope_theta"]);
  }
  refuse_other_rotations(config, parameters);

  RopeReading reading = scale_rope({
      .parameters = parameters,
      .head_size = head_size,
      .theta = read_positive(either(parameters["rope_theta"], config["rope_theta"]), default_theta),
      .max_positions = max_positions,
      .trained_positions = read_positive(parameters[trained], max_positions),
  });
  parameters.refuse_unread();
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (!is_finite(reading.rope.magnitude) ||
      !std::ranges::all_of(reading.rope.inverse_frequencies, is_finite)) {
    parameters.json().reject("which gives a rotation that is not finite; correct the file");
  }
  return reading;
}

}  // namespace warpfuse
