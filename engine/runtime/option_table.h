// The fields of EngineOptions and SamplingParams by name. The native flags, the bindings and the
// Python commands are all made from these tables.
#pragma once

#include <warpfuse/engine.h>

#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "core/error.h"

namespace warpfuse {

template <class Owner>
struct Option {
  template <class... Types>
  using FieldOf = std::variant<Types Owner::*...>;

  const char* name;  // its flag has hyphens for underscores
  FieldOf<bool, int, float, std::string, std::optional<int>, std::optional<int64_t>,
          std::optional<uint64_t>, std::optional<float>, std::optional<std::string>,
          std::vector<std::string>, TokenIds, std::map<int32_t, float>>
      field;                    // which has its type, and in a new Owner its default
  std::string_view value_name;  // empty for a switch
  std::string_view summary;
  bool unset_is_auto = false;  // and can be given as that word

  // Such a switch also has a flag that starts with "no-".
  bool is_on_by_default() const {
    const auto* is_on = std::get_if<bool Owner::*>(&field);
    return is_on != nullptr && Owner{}.**is_on;
  }

  // The summary, and the default where there is a value to show.
  std::string help() const {
    const std::string shown = std::visit(
        []<class Type>(Type Owner::* member) -> std::string {
          if constexpr (std::is_same_v<Type, bool>) {
            return Owner{}.*member ? "on" : "";
          } else if constexpr (std::is_arithmetic_v<Type> || std::is_same_v<Type, std::string>) {
            return concat(Owner{}.*member);
          } else {
            return "";
          }
        },
        field);
    if (unset_is_auto) return concat(summary, " (auto)");
    return shown.empty() ? std::string(summary) : concat(summary, " (", shown, ')');
  }
};

template <class Owner>
using OptionTable = std::span<const Option<Owner>>;

OptionTable<EngineOptions> engine_options();

// Together these three have all of SamplingParams, but for the mask.
OptionTable<SamplingParams> sampling_options();  // how each token is chosen
OptionTable<SamplingParams> stopping_options();  // where the output ends
OptionTable<SamplingParams> result_options();    // what comes back besides one text

}  // namespace warpfuse
