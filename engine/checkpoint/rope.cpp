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
#include <utility>

namespace warpfuse {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr const char* kTrainedPositions = "original_max_position_embeddings";

float to_float(double value) { return static_cast<float>(value); }

Json either(const Json& first, const Json& second) { return first ? first : second; }

bool is_default(const Json& type) {
  return type.is_string() && type.as<std::string>() == "default";
}

// "rope_scaling" and "rope_parameters" as one block, since model cards say to add the first to a
// config that may have the second. It keeps track of the keys that were read.
class RopeBlock {
 public:
  RopeBlock(const Json& scaling, const Json& parameters)
      : block_(scaling.size() > 0 ? scaling : parameters) {
    for (const auto& [key, value] : scaling.members()) add(key, value);
    const bool is_scaled = values_.contains("rope_type");
    for (const auto& [key, value] : parameters.members()) {
      if (!is_scaled || !is_default(value)) add(key, value);
    }
  }

  const Json& json() const { return block_; }

  Json operator[](const std::string& key) {
    read_.insert(key);
    return values_.contains(key) ? values_.at(key) : block_[key];
  }

  // For a key that changes nothing.
  void allow(const std::string& key) { read_.insert(key); }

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
  int span = 0;  // the elements of a head that are paired
  double theta = 0;
  int max_positions = 0;
  double trained_positions = 0;  // the context before it was stretched

  int pairs() const { return span / 2; }

  // Positions per radian of one pair.
  float period(int pair) const {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(span);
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

double stretch_factor(const RopeSettings& settings) {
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
    return settings.span * std::log(settings.trained_positions / (turns * kTurn)) /
           (2 * std::log(settings.theta));
  };
  double first = pair_that_turns(read_positive(parameters["beta_fast"], 32));
  double last = pair_that_turns(read_positive(parameters["beta_slow"], 1));
  if (parameters["truncate"].value_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, settings.span - 1.0);
  if (first == last) last += 0.001;

  const double factor = stretch_factor(settings);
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
  return static_cast<int>(std::clamp<double>(settings.trained_positions * stretch_factor(settings),
                                             settings.max_positions,
                                             std::numeric_limits<int>::max()));
}

double read_share(const Json& share) {
  const double value = read_positive(share, 1);
  if (value > 1) share.reject("but must be at most 1; correct the file");
  return value;
}

// Only the fastest pairs turn, at the frequencies that they have in a whole head.
Rope proportional_rope(const RopeSettings& settings) {
  const Json share = settings.parameters["partial_rotary_factor"];
  const float factor = to_float(read_positive(settings.parameters["factor"], 1));
  Rope rope = default_rope(settings);
  rope.inverse_frequencies.resize(static_cast<size_t>(read_share(share) * settings.span / 2));
  if (rope.pairs() == 0) share.reject("which leaves no pair to rotate; correct the file");
  for (float& frequency : rope.inverse_frequencies) frequency /= factor;
  return rope;
}

// Each pair is slowed by a factor of its own, from one list for the context that the model was
// first trained on and from another for longer ones.
RopeReading long_rope(const RopeSettings& settings) {
  const double factor = stretch_factor(settings);
  const double usual =
      factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(settings.trained_positions));
  const auto table = [&](const Json& list) {
    const std::vector<Json> factors = list.items();
    if (std::ssize(factors) != settings.pairs()) {
      list.reject("but must have an entry for each of the ", settings.pairs(),
                  " pairs that rotate; correct the file");
    }
    Rope rope{.magnitude = to_float(read_positive(settings.parameters["attention_factor"], usual))};
    for (int pair = 0; pair < settings.pairs(); ++pair) {
      const float slowing = to_float(read_positive(factors[pair]));
      rope.inverse_frequencies.push_back(1 / (slowing * settings.period(pair)));
    }
    return rope;
  };
  return {
      table(settings.parameters["short_factor"]),
      static_cast<int>(std::clamp<double>(settings.trained_positions, 1, settings.max_positions)),
      LongRope{table(settings.parameters["long_factor"]), settings.max_positions}};
}

RopeReading scale_rope(const RopeSettings& settings, const RopeVariant& variant) {
  const Json type = settings.parameters["rope_type"];
  if (!type && settings.parameters["factor"])
    type.reject("but a factor needs one; correct the file");
  const auto name = type.value_or<std::string>("default");
  if (name == "default") return {default_rope(settings), settings.max_positions};
  if (name == "longrope") return long_rope(settings);
  if (variant.only_longrope) {
    if (name == "su" || name == "yarn") return long_rope(settings);
    type.reject("which is not supported in this family; use a model with default or longrope RoPE");
  }
  if (name == "linear") return {linear_rope(settings), settings.max_positions};
  if (name == "llama3") return {llama3_rope(settings), settings.max_positions};
  if (name == "yarn") return {yarn_rope(settings), yarn_positions(settings)};
  if (name == "proportional") return {proportional_rope(settings), settings.max_positions};
  type.reject(
      "which is not supported; use a model with default, linear, llama3, yarn, longrope or ",
      "proportional RoPE");
}

int read_span(const ModelConfig& config, RopeBlock& parameters, int head_size, bool partial) {
  const Json share = either(parameters["partial_rotary_factor"], config["partial_rotary_factor"]);
  if (parameters["rope_type"].value_or<std::string>("") == "proportional") {
    parameters.add("partial_rotary_factor", share);  // which it applies in its own way
    return head_size;
  }
  if (!partial && share.value_or(1.0) != 1) {
    share.reject("which is not supported in this family; use a model that rotates the whole head");
  }
  const int span = static_cast<int>(head_size * read_share(share));
  if (span == 0 || span % 2 != 0) {
    share.reject("which rotates ", span, " elements of a head; use a model that rotates pairs");
  }
  return span;
}

void read_query_scaling(RopeBlock& parameters, Rope& rope) {
  const Json beta = parameters["llama_4_scaling_beta"];
  rope.query_beta = beta.as<double>() == 0 ? 0 : to_float(read_positive(beta));
  rope.query_period = read_length(parameters[kTrainedPositions]);
  parameters.allow("max_position_embeddings");
}

// `theta` counts where neither block has one.
RopeReading read_blocks(const ModelConfig& config, const Json& scaling, const Json& block,
                        const Json& theta, int head_size, const RopeVariant& variant) {
  if (config["rope_interleaved"].value_or(false)) {
    config["rope_interleaved"].reject("which is not supported; use a model without it");
  }
  RopeBlock parameters(scaling, block);
  parameters.add(kTrainedPositions, config[kTrainedPositions]);
  // Beside "rope_scaling", transformers would take the top level's theta and not the block's.
  if (scaling.size() > 0 && !scaling["rope_theta"] && config.states("rope_theta")) {
    parameters.add("rope_theta", theta);
  }
  if (variant.sections) {
    for (const char* key : {"mrope_section", "mrope_interleaved"}) parameters.allow(key);
  }
  const int positions = read_length(config["max_position_embeddings"]);
  const int span = read_span(config, parameters, head_size, variant.partial);
  RopeReading reading =
      scale_rope({.parameters = parameters,
                  .span = span,
                  .theta = read_positive(either(parameters["rope_theta"], theta), 10000),
                  .max_positions = positions,
                  .trained_positions = read_positive(parameters[kTrainedPositions], positions)},
                 variant);
  const auto finish = [&](Rope& rope) {
    if (span < head_size) rope.span = span;
    if (variant.scales_queries) read_query_scaling(parameters, rope);
    if (rope.query_beta != 0 && rope.pairs() < head_size / 2) {
      parameters.json().reject("which is not supported; use a model that rotates the whole head");
    }
    const auto is_finite = [](float value) { return std::isfinite(value); };
    if (!is_finite(rope.magnitude) || !std::ranges::all_of(rope.inverse_frequencies, is_finite)) {
      parameters.json().reject("which gives a rotation that is not finite; correct the file");
    }
  };
  finish(reading.rope);
  if (reading.long_rope) finish(reading.long_rope->rope);
  parameters.refuse_unread();
  return reading;
}

}  // namespace

RopeReading read_rope(const ModelConfig& config, int head_size, const RopeVariant& variant) {
  return read_blocks(config, config["rope_scaling"], config["rope_parameters"],
                     config["rope_theta"], head_size, variant);
}

RopeReading read_layer_rope(const ModelConfig& config, int head_size, bool full) {
  const Json blocks = config["rope_parameters"];
  for (const auto& [key, value] : blocks.members()) {
    if (key == "full_attention" || key == "sliding_attention" || !value || is_default(value))
      continue;
    value.reject("but must stand under \"full_attention\" or \"sliding_attention\"; move it there");
  }
  RopeReading reading =
      full ? read_blocks(config, config["rope_scaling"], blocks["full_attention"],
                         config["rope_theta"], head_size, {})
           : read_blocks(config, Json::parse("{}", ""), blocks["sliding_attention"],
                         config["rope_local_base_freq"], head_size, {});
  if (reading.long_rope)
    blocks.reject("but longrope is not supported here; use a model without it");
  return reading;
}

}  // namespace warpfuse
