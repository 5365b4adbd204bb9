#include "checkpoint/quantized/scheme.h"

#include <cctype>
#include <numeric>
#include <tuple>

namespace warpfuse {

bool Scheme::same_as(const Scheme& other) const {
  const auto settings = [](const Scheme& scheme) {
    // A binding, so that a new member cannot be forgotten here.
    const auto& [layout, type, rows, columns, place, zeros, groups, middle, inputs] = scheme;
    return std::tuple(layout, type, rows, columns, zeros, groups, middle, inputs);
  };
  return settings(*this) == settings(other);
}

WeightFormat Scheme::format(int columns) const {
  if (group_size == traits_of(type).subgroup) return {type, kLargestGroup};
  const int smallest = traits_of(type).smallest_group;
  if (group_size % smallest == 0) return {type, std::gcd(group_size, kLargestGroup)};
  if (group_size >= columns) return {type, kLargestGroup};
  group_setting.reject("which is not supported; use a model whose ", name_of(type),
                       " groups are whole rows or a multiple of ", smallest, " columns");
}

Json setting(const Json& config, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (config[name]) return config[name];
  }
  return config[*names.begin()];
}

std::string read_name(const Json& name, std::string_view fallback) {
  std::string text = name.value_or(std::string(fallback));
  for (char& letter : text) letter = static_cast<char>(std::tolower(uint8_t(letter)));
  return text;
}

QuantType read_integer_type(const Json& bits) {
  if (bits.as<int>() == 4) return QuantType::kInt4;
  if (bits.as<int>() == 8) return QuantType::kInt8;
  bits.reject("which is not supported; use a model with 4 or 8 bits");
}

int read_group_size(const Json& size, int fallback) {
  if (!size) return fallback;
  return size.as<int>() == -1 ? kWhole : read_size(size);
}

void read_block(const Json& sizes, Scheme& scheme) {
  const std::vector<Json> items = sizes.items();
  if (items.size() != 2) sizes.reject("but must list a block's rows and columns; correct the file");
  scheme.block_rows = read_size(items[0]);
  scheme.group_size = read_size(items[1]);
  scheme.group_setting = sizes;
}

}  // namespace warpfuse
