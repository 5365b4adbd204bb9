#include "checkpoint/quantized/gptq_style.h"

namespace warpfuse {
namespace {

Scheme read_scheme(const Json& config, const Json& overrides, const Layout& layout) {
  const auto find = [&](std::initializer_list<std::string_view> names) {
    return setting(overrides, names) ? setting(overrides, names) : setting(config, names);
  };
  if (const Json word = find({"pack_dtype"}); read_name(word, "int32") != "int32") {
    word.reject("which is not supported; use a model that is packed in int32");
  }
  const Json group_size = find({"group_size", "q_group_size"});
  const bool scattered =
      find({"desc_act"}).value_or(false) && !find({"static_groups"}).value_or(false);
  return {.layout = &layout,
          .type = read_integer_type(find({"bits", "w_bit", "wbits"})),
          .group_size = read_group_size(group_size, 128),
          .group_setting = group_size,
          .needs_zeros = true,
          .needs_groups = scattered && !layout.groups.empty(),
          .middle_zeros = find({"sym"}).value_or(true)};
}

}  // namespace

std::vector<Scheme> read_gptq_style(const Json& config, const Layout& layout) {
  // GPTQModel then transforms the inputs of some layers as it runs.
  if (config["rotation"]) {
    config["rotation"].reject("which is not supported; use a model that was not rotated");
  }
  // GPTQModel then adds a low-rank correction to each layer's result.
  if (config["adapter"]) {
    config["adapter"].reject("which is not supported; use a model without an adapter");
  }
  std::vector<Scheme> schemes = {read_scheme(config, config, layout)};
  for (const auto& [pattern, overrides] : config["dynamic"].members()) {
    if (!pattern.starts_with("-:")) schemes.push_back(read_scheme(config, overrides, layout));
  }
  return schemes;
}

}  // namespace warpfuse
