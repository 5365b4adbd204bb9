// From the text of a JSON document to its tree, within limits on what that may cost.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string_view>

#include "core/json.h"

namespace warpfuse {

inline constexpr std::string_view kJsonCure = "correct the file, or download it again";

// transformers 4 writes Infinity, -Infinity and NaN as bare words, and transformers 5 as
// {"__float__": "Infinity"}. A tree has the second form.
inline constexpr std::string_view kFloatTag = "__float__";
std::optional<double> float_named(std::string_view word);

// What one pass tells of a text, without allocating. It is exact for valid JSON.
struct JsonOutline {
  int64_t depth = 0;
  int64_t values = 0;   // within the top level, at any depth; a list or an object is one too
  int64_t members = 0;  // of the top level
};

JsonOutline outline_json(std::string_view text);

// All throw a ModelError that names `source`.
void check_json_size(size_t bytes, std::string_view source);
void check_json_limits(std::string_view text, std::string_view source);
nlohmann::json parse_json(std::string_view text, std::string_view source,
                          std::span<const Json::Table> tables);

}  // namespace warpfuse
