// What --json prints.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "cli/console.h"

namespace warpfuse::cli {

using JsonOutput = nlohmann::ordered_json;

template <class Value>
JsonOutput or_null(const std::optional<Value>& value) {
  return value ? JsonOutput(*value) : JsonOutput();
}

// As one line of standard output.
inline void print_json(const JsonOutput& object) {
  print(object.dump(-1, ' ', /*ensure_ascii=*/false, JsonOutput::error_handler_t::replace) + '\n');
}

}  // namespace warpfuse::cli
