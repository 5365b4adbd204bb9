// The fuzzer's targets, and what they all ask of a parser.
#pragma once

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/utf8.h"

namespace warpfuse::fuzz {

struct Target {
  std::string_view name;
  // False if the parser refused the input as it should. Any exception is a finding.
  bool (*run)(std::string_view input);
  // Inputs that it accepts.
  std::vector<std::string> (*seeds)();
};

extern const Target kSafetensorsTarget, kConfigTarget, kTokenizerTarget, kTextTarget,
    kLayoutsTarget, kGgufTarget;

inline constexpr std::array kTargets = {&kSafetensorsTarget, &kConfigTarget,  &kTokenizerTarget,
                                        &kTextTarget,        &kLayoutsTarget, &kGgufTarget};

inline void require(bool holds, std::string_view promise) {
  if (!holds) throw std::runtime_error("it does not hold that " + std::string(promise));
}

inline bool is_utf8(std::string_view text) { return utf8::valid_size(text) == text.size(); }

// False if `parse` throws a Refusal, whose message Python must be able to decode.
template <class Refusal = ModelError, class Parse>
bool accepts(const Parse& parse) {
  try {
    parse();
    return true;
  } catch (const Refusal& refusal) {
    require(is_utf8(refusal.what()), "a message is UTF-8: " + std::string(refusal.what()));
    return false;
  }
}

}  // namespace warpfuse::fuzz
