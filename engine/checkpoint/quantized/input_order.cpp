#include "checkpoint/quantized/input_order.h"

#include <algorithm>

#include "checkpoint/quantized/words.h"

namespace warpfuse {
namespace {

bool all_unset(const uint8_t* groups, int count) {
  return std::all_of(groups, groups + count * kWordBytes,
                     [](uint8_t byte) { return byte == 0xff; });
}

}  // namespace

std::vector<int32_t> read_input_order(const StoredModule& module) {
  const std::string_view tensor = module.layout().groups;
  if (!module.scheme.needs_groups && module.type_of(tensor).empty()) return {};
  const uint8_t* group_of_input = module.data(tensor, "I32", {module.columns});
  if (module.layout().groups_may_be_unset && all_unset(group_of_input, module.columns)) return {};

  const int group_size = module.scheme.group_size;
  std::vector<int32_t> order(module.columns);
  std::vector<int> filled(module.groups());
  for (int input = 0; input < module.columns; ++input) {
    const auto group = static_cast<int32_t>(load_word(group_of_input, input));
    if (group < 0 || group >= std::ssize(filled)) {
      fail<ModelError>(module.describe(tensor), " puts input ", input, " in group ", group,
                       ", but the groups are 0 to ", filled.size() - 1, kCureForDamage);
    }
    const int size = std::min(group_size, module.columns - group * group_size);
    if (filled[group] == size) {
      fail<ModelError>(
          module.describe(tensor), " puts more than ", size, " inputs in group ", group,
          ", and uneven groups are not supported; use a model whose groups are of ", "one size");
    }
    order[group * group_size + filled[group]++] = input;
  }
  if (std::ranges::is_sorted(order)) return {};
  return order;
}

}  // namespace warpfuse
