// Reading the components of tokenizer.json: normalizers, pre-tokenizers and so on.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "core/utf8.h"

namespace warpfuse {

inline std::string type_of(const Json& component) { return component["type"].as<std::string>(); }

// Every text, or every token, passes through each.
inline constexpr size_t kMaxSteps = 1024;

// The steps of a component in order, with each Sequence opened. None if the component is null.
inline std::vector<Json> steps_of(const Json& component, std::string_view sequence_key) {
  if (!component) return {};
  if (type_of(component) != "Sequence") return {component};
  const Json children = component[sequence_key];
  if (!children) children.reject("but a Sequence must list its steps there");
  const auto check_count = [&](size_t count) {
    if (count > kMaxSteps) {
      children.reject("which has more than ", kMaxSteps, " steps; use a tokenizer with fewer");
    }
  };
  check_count(children.size());
  std::vector<Json> steps;
  for (const Json& child : children.items()) {
    for (const Json& step : steps_of(child, sequence_key)) steps.push_back(step);
    check_count(steps.size());
  }
  return steps;
}

[[noreturn]] inline void refuse(const Json& setting, std::string_view supported) {
  setting.reject("which warpfuse does not support; use a tokenizer with ", supported);
}

// The pre-tokenizer and the decoder of this name share their settings.
struct Metaspace {
  enum class Prepend : uint8_t { kAlways, kFirst, kNever };

  explicit Metaspace(const Json& step) : marker(step["replacement"].as<std::string>()) {
    if (marker.empty() || utf8::character_at(marker, 0) != marker) {
      step["replacement"].reject("but must be a character, such as U+2581");
    }
    const auto scheme = step["prepend_scheme"].value_or<std::string>("always");
    if (scheme == "never" || !step["add_prefix_space"].value_or(true)) {
      prepend = Prepend::kNever;
    } else if (scheme == "first") {
      prepend = Prepend::kFirst;
    } else if (scheme != "always") {
      refuse(step["prepend_scheme"], "always, first or never");
    }
  }

  std::string marker;  // stands for a space
  Prepend prepend = Prepend::kAlways;
};

}  // namespace warpfuse
