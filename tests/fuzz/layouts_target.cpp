// Sections: a quantization_config, and choices. Random tensors would never match a config, so the
// choices write one module as one of its schemes calls for, and then bend it.
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "checkpoint/quantized/quantized_tensors.h"
#include "core/join.h"
#include "input.h"
#include "scratch_folder.h"
#include "targets.h"

namespace warpfuse::fuzz {
namespace {

constexpr size_t kGapBytes = 256;  // after each tensor

template <class Element>
std::string bytes_of(const std::vector<Element>& elements) {
  return {reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(Element)};
}

// Writes the tensors of the module "m".
class ModuleWriter {
 public:
  ModuleWriter(const Scheme& scheme, int rows, int columns, Choices& choices)
      : scheme_(scheme),
        layout_(*scheme.layout),
        columns_(columns),
        blocks_(ceil_div(rows, scheme.block_rows)),
        groups_(ceil_div(columns, scheme.group_size)),
        choices_(choices) {
    add(layout_.codes, layout_.code_type,
        layout_.code_shape(rows, columns, scheme.codes_per_word()), harmless_bytes(61));
    if (scheme.type == QuantType::kNvfp4) {
      add(layout_.scales, "F8_E4M3", scale_shape(), harmless_bytes(13));
      for (const char* name : {"weight_scale_2", "weight_global_scale"}) add(name, "F32", {}, "<");
      return;
    }
    add(layout_.scales, choices.one_of({"F16", "BF16", "F32", "F8_E8M0"}), scale_shape(),
        harmless_bytes(13));
    if (scheme.needs_zeros || choices.rarely()) add_zeros();
    if (scheme.needs_groups || (!layout_.groups.empty() && choices.below(4) == 1)) add_groups();
    if (choices.below(2) == 1) add("input_scale", choices.one_of({"F32", "BF16"}), {1}, "<");
    if (choices.below(4) == 1) add("input_zero_point", "I8", {1}, std::string(1, '\0'));
  }

  std::string file() const { return safetensors_bytes(header_ + '}', data_); }

 private:
  // In any floating-point type they are finite.
  std::string harmless_bytes(size_t count) {
    std::string bytes = common_choices(choices_.byte(), count);
    for (char& byte : bytes) byte = static_cast<char>(byte & 0xB7);
    return bytes;
  }

  std::vector<int64_t> scale_shape() {
    if (blocks_ * groups_ == 1) return std::vector<int64_t>(choices_.below(3), 1);
    return layout_.transposed_scales ? std::vector{groups_, blocks_}
                                     : std::vector{blocks_, groups_};
  }

  void add_zeros() {
    const int64_t words = ceil_div<int64_t>(blocks_, scheme_.codes_per_word());
    if (layout_.transposed_scales) {
      add(layout_.zeros, "I32", {groups_, words}, harmless_bytes(7));
    } else if (choices_.below(2) == 1) {
      add(layout_.zeros, "I32", {words, groups_}, harmless_bytes(7));
    } else {
      add(layout_.zeros, "I8", scale_shape(), std::string(1, char(choices_.below(3) - 1)));
    }
  }

  void add_groups() {
    std::vector<int32_t> groups(columns_, -1);
    if (!layout_.groups_may_be_unset || choices_.below(4) != 1) {
      for (int input = 0; input < columns_; ++input) groups[input] = input / scheme_.group_size;
    }
    for (int swaps = choices_.below(4); swaps > 0; --swaps) {
      const int from_end = choices_.below(columns_);
      std::swap(groups[choices_.below(columns_)], groups[columns_ - 1 - from_end]);
    }
    add(layout_.groups, "I32", {columns_}, bytes_of(groups));
  }

  // The tensor's bytes repeat `pattern`. Each choice here damages it in one way.
  void add(std::string_view name, std::string_view type, std::vector<int64_t> shape,
           std::string pattern) {
    if (choices_.rarely()) return;
    if (choices_.rarely()) {
      type = choices_.one_of({"F32", "F16", "BF16", "I32", "I8", "F8_E4M3", "F8_E8M0", "I64", ""});
    }
    if (choices_.rarely()) shape.resize(choices_.below(4), 1);
    if (choices_.rarely() && !shape.empty())
      shape[choices_.below(shape.size())] = choices_.below(9);
    if (choices_.rarely()) pattern.assign(1, static_cast<char>(choices_.byte()));
    while (choices_.rarely()) {
      const int offset = choices_.below(pattern.size());
      pattern[offset] = static_cast<char>(choices_.byte());
    }
    size_t size = type.ends_with("32") ? 4 : type.ends_with("16") ? 2 : 1;
    for (const int64_t length : shape) size *= length;
    if (choices_.rarely()) size = choices_.below(size + 2);

    data_.append(choices_.below(4), '\0');  // so that it is not always aligned
    const size_t begin = data_.size();
    while (data_.size() < begin + size) data_ += pattern;
    data_.resize(begin + size + kGapBytes);
    header_ += concat(",\"m.", name, R"(":{"dtype":")", type, R"(","shape":[)", join(shape, ","),
                      R"(],"data_offsets":[)", begin, ',', begin + size, "]}");
  }

  const Scheme& scheme_;
  const Layout& layout_;
  int columns_;
  int64_t blocks_, groups_;
  Choices& choices_;
  std::string header_ = R"({"__metadata__":{})";
  std::string data_;
};

// AddressSanitizer knows nothing of a mapped file, so this tells it of the gaps between tensors.
class PoisonedGaps {
 public:
  explicit PoisonedGaps(const SafetensorsFile& file) {
    for (const auto& [name, entry] : file.entries()) {
      gaps_.push_back(entry.bytes.data() + entry.bytes.size());
      ASAN_POISON_MEMORY_REGION(gaps_.back(), kGapBytes);
    }
  }
  PoisonedGaps(const PoisonedGaps&) = delete;
  PoisonedGaps& operator=(const PoisonedGaps&) = delete;
  ~PoisonedGaps() {
    for (const std::byte* gap : gaps_) ASAN_UNPOISON_MEMORY_REGION(gap, kGapBytes);
  }

 private:
  std::vector<const std::byte*> gaps_;
};

struct ReadRows {
  explicit ReadRows(const Matrix& matrix)
      : codes(matrix.rows() * matrix.columns()),
        scales(matrix.rows() * matrix.format().groups(matrix.columns())),
        subscales(matrix.rows() * matrix.format().subscales(matrix.columns())) {
    matrix.read_codes({codes.data(), scales.data(), subscales.data()});
  }

  std::vector<uint8_t> codes;
  std::vector<GroupScale> scales;
  std::vector<uint8_t> subscales;
};

void check_matrix(const Matrix& matrix, Choices& choices) {
  const WeightFormat format = matrix.format();
  require(format.group_size >= kSmallestGroup && kLargestGroup % format.group_size == 0,
          "a group's size suits the kernels");
  std::vector<bool> taken(matrix.columns());
  for (const int32_t input : matrix.input_order()) {
    require(!taken.at(input), "the order of the inputs is a permutation");
    taken[input] = true;
  }
  require(std::isfinite(matrix.declared_inputs().fixed_scale), "the inputs' scale is finite");

  const ReadRows all(matrix);
  const int groups = format.groups(matrix.columns());
  for (size_t index = 0; index < all.scales.size(); ++index) {
    require(std::isfinite(all.scales[index].scale()), "scales are finite");
    require(!format.per_channel || all.scales[index] == all.scales[index - index % groups],
            "a row that is said to have one scale has one");
  }
  const int first = choices.below(matrix.rows());
  const Matrix slice = matrix.slice_rows(first, 1 + choices.below(matrix.rows() - first));
  const ReadRows some(slice);
  require(std::equal(some.codes.begin(), some.codes.end(), &all.codes[first * matrix.columns()]) &&
              std::equal(some.scales.begin(), some.scales.end(), &all.scales[first * groups]),
          "some rows read as they do among all");

  std::vector<float> weights(matrix.columns());
  slice.slice_rows(0, 1).read_floats(weights.data());
  for (int column = 0; column < matrix.columns(); ++column) {
    const uint8_t code = some.codes[column];
    require(code >> bits_of(format.type) == 0, "a code fits its bits");
    require(format.type != QuantType::kFp8 || (code & 0x7f) != 0x7f, "no FP8 code is NaN");
    require(!std::isnan(weights[column]), "no weight is NaN");
  }
}

bool run_layouts(std::string_view input) {
  const std::string config = concat(R"({"quantization_config":)", take_section(input), '}');
  return accepts([&] {
    const auto schemes = read_schemes(Json::parse(config, "config.json"), scratch_folder());
    if (schemes.empty()) fail<ModelError>("the config quantises nothing");
    Choices choices(input);
    // Either may cross the sizes at which the readers split their work, but not both at once.
    const bool is_tall = choices.below(2) == 1;
    const int rows = 1 + choices.below(is_tall ? 160 : 20);
    const int short_of_whole = choices.below(2) == 1 ? choices.below(32) : 0;
    int columns = 32 * (1 + choices.below(is_tall ? 4 : 36)) - short_of_whole;
    const Scheme& scheme = schemes[choices.below(schemes.size())];
    if (scheme.type == QuantType::kNvfp4 && !choices.rarely()) {
      columns = round_up(columns, scheme.group_size);  // it has no short groups
    }
    const std::string file = ModuleWriter(scheme, rows, columns, choices).file();

    const QuantizedTensors tensors(write_scratch("layout.safetensors", file), schemes);
    const PoisonedGaps gaps(tensors.file_of(concat("m.", scheme.layout->codes)));
    const Matrix matrix = tensors.codes("m", rows, columns);
    if (!matrix) fail<ModelError>("the module is not quantised");
    check_matrix(matrix, choices);
  });
}

std::string compressed_tensors(std::string_view format, std::string_view group) {
  return concat(R"({"quant_method":"compressed-tensors","format":")", format,
                R"(","config_groups":{"group_0":{)", group, "}}}");
}

std::vector<std::string> layouts_seeds() {
  const std::vector<std::string> configs = {
      R"({"quant_method":"gptq","bits":4,"group_size":32,"desc_act":true,"static_groups":false,)"
      R"("sym":true,"pack_dtype":"int32","is_marlin_format":false,"rotation":null,"adapter":null})",
      R"({"quant_method":"gptq","checkpoint_format":"gptq_v2","bits":8,"group_size":-1,)"
      R"("sym":false,"dynamic":{"+:up":{"bits":4,"group_size":64},"-:down":{}}})",
      R"({"quant_method":"awq","version":"GEMM","backend":"autoawq","w_bit":4,"q_group_size":96,)"
      R"("dynamic":{"up":{"wbits":4}}})",
      R"({"quant_method":"fp8","fmt":"e4m3","weight_block_size":[8,64],)"
      R"("activation_scheme":"dynamic","weight_scale_semantics":null})",
      R"({"quant_method":"fp8","activation_scheme":"static"})",
      R"({"quant_method":"modelopt","quant_algo":"MIXED_PRECISION","quantized_layers":{)"
      R"("a":{"quant_algo":"FP8"},"b":{"quant_algo":"W4A16_NVFP4","group_size":16}}})",
      compressed_tensors("nvfp4-pack-quantized", R"("weights":{"group_size":16})"),
      compressed_tensors("pack-quantized",
                         R"("weights":{"num_bits":4,"type":"int","strategy":"group",)"
                         R"("group_size":32,"symmetric":false,"actorder":"group"})"),
      compressed_tensors(
          "int-quantized",
          R"("weights":{"num_bits":8,"strategy":"channel","symmetric":false},)"
          R"("input_activations":{"type":"int","strategy":"tensor","dynamic":false})"),
      compressed_tensors(
          "float-quantized",
          R"("weights":{"type":"float","strategy":"block","block_structure":[4,128]},)"
          R"("input_activations":{"num_bits":8,"type":"float","dynamic":"local"})"),
      R"({"quant_method":"compressed-tensors","sparsity_config":{"format":"dense"},)"
      R"("transform_config":{},"config_groups":{"a":{"format":"naive-quantized","weights":{}},)"
      R"("b":{"format":"pack-quantized","weights":{"group_size":1024,"actorder":false}},"c":{}}})",
  };
  std::vector<std::string> seeds;
  for (const std::string& config : configs) {
    for (int variant = 0; variant < 4; ++variant) {
      seeds.push_back(config + kSeparator + common_choices(seeds.size(), 80));
    }
  }
  return seeds;
}

}  // namespace

const Target kLayoutsTarget{"layouts", run_layouts, layouts_seeds};

}  // namespace warpfuse::fuzz
