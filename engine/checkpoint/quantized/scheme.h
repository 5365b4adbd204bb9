// What a checkpoint's config says of its quantised matrices. A new layout is a file in this folder,
// and a new quant_method is declared here and listed in quantized_tensors.cpp.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "quant/matrix.h"

namespace warpfuse {

struct StoredModule;

// How a library names and arranges the tensors of one module.
struct Layout {
  std::string_view codes, scales, zeros, groups;  // names; `groups` holds the group of each input
  std::string_view code_type;                     // as safetensors spells it
  std::vector<int64_t> (*code_shape)(int rows, int columns, int codes_per_word);
  bool transposed_scales = false;    // [group][row]
  bool byte_scales = false;          // E8M0, typed as U8
  bool groups_may_be_unset = false;  // all -1, for inputs in their own order
  std::shared_ptr<const StoredCodes> (*open)(const StoredModule& module);
};

// As a count of rows or columns: all that a matrix has.
inline constexpr int kWhole = kMaxSize;

// Of a module's inputs: a scale for each token, one stored scale, or neither of the two that the
// kernels have. Such inputs stay exact, since a coarser scheme would cost accuracy.
enum class InputScales : uint8_t { kNone, kDynamic, kStatic };

// One way in which a checkpoint's matrices may be stored. A scale serves a block of `block_rows` by
// `group_size` weights, and the last blocks may be short.
struct Scheme {
  const Layout* layout;
  QuantType type;
  int block_rows = 1;
  int group_size = kWhole;
  Json group_setting;  // what gave the group size, for errors
  // A module that has either tensor without need is still read with it.
  bool needs_zeros = false;
  bool needs_groups = false;
  bool middle_zeros = false;  // the config says that each stored zero is the middle code
  InputScales inputs = InputScales::kNone;

  int codes_per_word() const { return 32 / bits_of(type); }
  // In all but where the config states it.
  bool same_as(const Scheme& other) const;
  // Throws ModelError where no format has groups that fit within the scheme's.
  WeightFormat format(int columns) const;
};

// By quant_method. Each takes the quantization_config and refuses what it cannot read.
std::vector<Scheme> read_awq(const Json& config);
std::vector<Scheme> read_compressed_tensors(const Json& config);
std::vector<Scheme> read_fp8(const Json& config);
std::vector<Scheme> read_gptq(const Json& config);
std::vector<Scheme> read_modelopt(const Json& config);
std::vector<Scheme> read_mxfp4(const Json& config);

// From the `weights` of a group of compressed-tensors.
Scheme read_packed_nvfp4(const Json& weights);

// The first of a setting's names that `config` has, or else its first name.
Json setting(const Json& config, std::initializer_list<std::string_view> names);

// In lower case, as the libraries compare them.
std::string read_name(const Json& name, std::string_view fallback);

// From a count of bits.
QuantType read_integer_type(const Json& bits);

// -1 gives kWhole.
int read_group_size(const Json& size, int fallback);

// Sets the block's sizes from a list of rows and columns.
void read_block(const Json& sizes, Scheme& scheme);

}  // namespace warpfuse
