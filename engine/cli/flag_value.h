// What follows a flag, as a value of each type that an option may have.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/error.h"

namespace warpfuse::cli {

struct FlagValue {
  std::string_view flag;
  std::string_view text;

  [[noreturn]] void refuse(std::string_view expected) const {
    fail<std::invalid_argument>("--", flag, " takes ", expected, ", not \"", text, '"');
  }

  template <class Number>
  Number as() const {
    Number number{};
    const char* last = text.data() + text.size();
    const bool has_plus = text.starts_with('+') && !text.starts_with("+-");
    const auto [end, error] = std::from_chars(text.data() + (has_plus ? 1 : 0), last, number);
    if (error == std::errc::result_out_of_range) refuse("a number within range");
    if (error == std::errc() && end == last) return number;
    if (std::is_floating_point_v<Number>) refuse("a number such as 0.8");
    refuse(std::is_signed_v<Number> ? "a whole number" : "a whole number, 0 or more");
  }

  int at_least(int least) const {
    const int number = as<int>();
    if (number < least) refuse(concat(least, " or more"));
    return number;
  }

  // Spaces separate too, since that is how ids are printed.
  std::vector<int> list(int least) const {
    std::vector<int> numbers;
    for (size_t start = 0; start <= text.size();) {
      const size_t end = std::min(text.find_first_of(", ", start), text.size());
      numbers.push_back(FlagValue{flag, text.substr(start, end - start)}.at_least(least));
      start = std::max(end + 1, std::min(text.find_first_not_of(' ', end + 1), text.size()));
    }
    return numbers;
  }

  template <class Number>
  void store(Number& field) const {
    field = as<Number>();
  }

  template <class Value>
  void store(std::optional<Value>& field) const {
    store(field.emplace());
  }

  void store(bool& field) const { field = !flag.starts_with("no-"); }
  void store(std::string& field) const { field = text; }
  void store(std::vector<std::string>& field) const { field.emplace_back(text); }
  void store(std::vector<int32_t>& field) const { field.push_back(as<int32_t>()); }

  void store(std::map<int32_t, float>& biases) const {
    const size_t equals = text.find('=');
    if (equals == std::string_view::npos) refuse("ID=BIAS");
    const auto token = FlagValue{flag, text.substr(0, equals)}.as<int32_t>();
    biases[token] = FlagValue{flag, text.substr(equals + 1)}.as<float>();
  }
};

}  // namespace warpfuse::cli
