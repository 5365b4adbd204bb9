#include "checkpoint/quantized/stored_module.h"

#include <algorithm>

namespace warpfuse {

std::string tensor_name(const std::string& module, std::string_view tensor, StackIndex stack) {
  constexpr std::string_view kWeight = "weight";
  if (stack.count == 0) return (module + '.').append(tensor);
  if (!tensor.starts_with(kWeight)) return (module + '_').append(tensor);
  return std::string(module).append(tensor.substr(kWeight.size()));
}

Fit StoredModule::fit() const {
  const auto* codes = find(layout().codes);
  const auto* scales = find(layout().scales);
  return {
      .has_codes = codes != nullptr,
      .codes_match = codes != nullptr && codes->dtype == layout().code_type &&
                     codes->shape == full_shape(code_shape()),
      .has_scales = scales != nullptr,
      .scales_match =
          scales != nullptr && scales->shape == full_shape(per_block_shape(layout().scales)),
      .zeros_match = scheme.needs_zeros != type_of(layout().zeros).empty(),
      .has_needed_groups = !scheme.needs_groups || !type_of(layout().groups).empty(),
  };
}

const SafetensorsFile::Entry* StoredModule::find(std::string_view tensor) const {
  return tensors.find(full_name(tensor));
}

std::string_view StoredModule::type_of(std::string_view tensor) const {
  const auto* entry = find(tensor);
  return entry != nullptr ? entry->dtype : std::string_view();
}

std::string_view StoredModule::float_type_of(std::string_view tensor) const {
  return float_type(type_of(tensor)) ? type_of(tensor) : "F32";
}

// Libraries store one as [], [1] or [1, 1].
bool StoredModule::is_lone_number(std::string_view tensor) const {
  const auto* entry = find(tensor);
  return entry != nullptr && stack.count == 0 &&
         std::ranges::all_of(entry->shape, [](int64_t size) { return size == 1; });
}

float StoredModule::lone_number(std::string_view tensor) const {
  const auto shape = is_lone_number(tensor) ? find(tensor)->shape : std::vector<int64_t>{};
  const std::string_view type = float_type_of(tensor);
  return load_float(float_type(type).value_or(DType::kF32),
                    reinterpret_cast<const std::byte*>(data(tensor, type, shape)));
}

std::string StoredModule::describe(std::string_view tensor) const {
  return tensors.file_of(full_name(tensor)).describe(full_name(tensor));
}

const uint8_t* StoredModule::data(std::string_view tensor, std::string_view type,
                                  const std::vector<int64_t>& shape) const {
  const std::string full = full_name(tensor);
  const SafetensorsFile& file = tensors.file_of(full);
  const auto* all = reinterpret_cast<const uint8_t*>(file.data(full, type, full_shape(shape)));
  return stack.index == 0 ? all : all + file.entry(full).bytes.size() / stack.count * stack.index;
}

const uint8_t* StoredModule::codes() const {
  return data(layout().codes, layout().code_type, code_shape());
}

const uint8_t* StoredModule::per_block(std::string_view tensor, std::string_view type) const {
  return data(tensor, type, per_block_shape(tensor));
}

std::vector<int64_t> StoredModule::full_shape(std::vector<int64_t> shape) const {
  if (stack.count > 0) shape.insert(shape.begin(), stack.count);
  return shape;
}

std::vector<int64_t> StoredModule::code_shape() const {
  return layout().code_shape(rows, columns, scheme.codes_per_word());
}

std::vector<int64_t> StoredModule::per_block_shape(std::string_view tensor) const {
  if (blocks() == 1 && groups() == 1 && is_lone_number(tensor)) return find(tensor)->shape;
  if (layout().transposed_scales) return {groups(), blocks()};
  return {blocks(), groups()};
}

}  // namespace warpfuse
