// The tensors of one quantised linear layer, read as one scheme calls for.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/quantized/scheme.h"
#include "checkpoint/stored_tensors.h"

namespace warpfuse {

// Ends a message about a value that no sound checkpoint holds.
inline constexpr std::string_view kCureForDamage =
    "; download the model again, or quantise it again";

// How well a module's tensors match a scheme. Earlier members count for more.
struct Fit {
  bool has_codes = false;
  bool codes_match = false;  // in type and shape
  bool has_scales = false;
  bool scales_match = false;  // in shape
  bool zeros_match = false;   // there if needed, and only then
  bool has_needed_groups = false;

  auto operator<=>(const Fit&) const = default;
};

// One matrix of a stack, each of whose tensors has a first dimension of `count`.
struct StackIndex {
  int count = 0;  // 0 for a module of its own
  int index = 0;
};

// A stack's name takes the place of "weight", as in "gate_up_proj_scale".
std::string tensor_name(const std::string& module, std::string_view tensor, StackIndex stack);

// Tensors go by their names within the module, such as "qweight". Every error is a ModelError.
struct StoredModule {
  const StoredTensors& tensors;
  const std::string& name;
  int rows;
  int columns;
  const Scheme& scheme;
  StackIndex stack;

  const Layout& layout() const { return *scheme.layout; }
  int blocks() const { return ceil_div(rows, scheme.block_rows); }  // down a column
  int groups() const { return ceil_div(columns, scheme.group_size); }

  Fit fit() const;

  // Null, empty and false where the tensor is missing.
  const SafetensorsFile::Entry* find(std::string_view tensor) const;
  std::string_view type_of(std::string_view tensor) const;
  bool is_lone_number(std::string_view tensor) const;

  // F32 stands in for a type that is no float, so that the error of reading names one that is.
  std::string_view float_type_of(std::string_view tensor) const;

  // The file and the tensor's full name.
  std::string describe(std::string_view tensor) const;

  const uint8_t* data(std::string_view tensor, std::string_view type,
                      const std::vector<int64_t>& shape) const;
  const uint8_t* codes() const;
  float lone_number(std::string_view tensor) const;
  // Of a tensor with an element for each block.
  const uint8_t* per_block(std::string_view tensor, std::string_view type) const;

 private:
  std::string full_name(std::string_view tensor) const { return tensor_name(name, tensor, stack); }
  std::vector<int64_t> full_shape(std::vector<int64_t> shape) const;
  std::vector<int64_t> code_shape() const;
  std::vector<int64_t> per_block_shape(std::string_view tensor) const;
};

}  // namespace warpfuse
