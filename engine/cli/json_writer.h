// Just enough JSON for --json.
#pragma once

#include <charconv>
#include <cmath>
#include <concepts>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/join.h"

namespace warpfuse::cli {

class JsonObject;

std::string to_json(const JsonObject& object);

// `text` is UTF-8.
std::string to_json(std::string_view text);

template <class Number>
  requires std::is_arithmetic_v<Number>
std::string to_json(Number number) {
  if constexpr (std::same_as<Number, bool>) {
    return number ? "true" : "false";
  } else {
    if (!std::isfinite(number)) return "null";
    char digits[32];
    return {digits, std::to_chars(digits, std::end(digits), number).ptr};
  }
}

template <class Value>
std::string to_json(const std::optional<Value>& value) {
  return value ? to_json(*value) : "null";
}

template <std::ranges::range Items>
  requires(!std::convertible_to<Items, std::string_view>)
std::string to_json(const Items& items) {
  return '[' + join(items, ", ", [](const auto& item) { return to_json(item); }) + ']';
}

class JsonObject {
 public:
  template <class Value>
  JsonObject& add(std::string_view key, const Value& value) {
    if (!members_.empty()) members_ += ", ";
    members_ += to_json(key) + ": " + to_json(value);
    return *this;
  }

  friend std::string to_json(const JsonObject& object);

 private:
  std::string members_;
};

// As one line of standard output.
void print_json(const JsonObject& object);

}  // namespace warpfuse::cli
