// AWQ's GEMM layout. A word holds eight outputs of one input, the even ones first.
#include "checkpoint/quantized/gptq_style.h"
#include "checkpoint/quantized/grouped_codes.h"
#include "checkpoint/quantized/words.h"

namespace warpfuse {
namespace {

constexpr int kBits = 4;
constexpr int kRowsPerWord = 8;

int nibble_of(int row) { return row % 2 * 4 + row % kRowsPerWord / 2; }

void take_nibbles(std::span<const uint32_t> words, int nibble, uint8_t* __restrict to) {
  for (const uint32_t word : words) *to++ = code_in(word, kBits, nibble);
}

class AwqCodes final : public GroupedCodes {
 public:
  explicit AwqCodes(const StoredModule& module)
      : GroupedCodes(module),
        width_(ceil_div(rows(), kRowsPerWord)),
        zeros_(module.data(module.layout().zeros, "I32", {module.groups(), width_})) {}

 private:
  void unpack(int first_row, int count, uint8_t* to) const override {
    const int first = first_row / kRowsPerWord;
    const int end = ceil_div(first_row + count, kRowsPerWord);
    const auto words = transpose_words(codes(), columns(), width_, first, end - first);
    const size_t size = columns();
    for (int row = first_row; row < first_row + count; ++row, to += size) {
      take_nibbles({&words[(row / kRowsPerWord - first) * size], size}, nibble_of(row), to);
    }
  }

  int zero(int row, int group) const override {
    const uint32_t word = load_word(zeros_, int64_t{group} * width_ + row / kRowsPerWord);
    return code_in(word, kBits, nibble_of(row));
  }

  int width_;             // in words, of the codes and of the zeros
  const uint8_t* zeros_;  // [group][row], packed
};

std::vector<int64_t> awq_shape(int rows, int columns, int codes_per_word) {
  return {columns, ceil_div(rows, codes_per_word)};
}

constexpr Layout kAwq = {.codes = "qweight",
                         .scales = "scales",
                         .zeros = "qzeros",
                         .code_type = "I32",
                         .code_shape = awq_shape,
                         .transposed_scales = true,
                         .open = open_as<AwqCodes>};

void refuse_other_layouts(const Json& config) {
  constexpr std::string_view kRefusal = "which is not supported; use a 4-bit AWQ GEMM model";
  const Json version = setting(config, {"version", "format", "checkpoint_format"});
  if (read_name(version, "gemm") != "gemm") version.reject(kRefusal);
  if (read_name(config["backend"], "") == "llm-awq") config["backend"].reject(kRefusal);

  const auto check_bits = [&](const Json& settings) {
    const Json bits = setting(settings, {"bits", "w_bit", "wbits"});
    if (bits.value_or(kBits) != kBits) bits.reject(kRefusal);
  };
  check_bits(config);
  for (const auto& [pattern, overrides] : config["dynamic"].members()) {
    if (!pattern.starts_with("-:")) check_bits(overrides);
  }
}

}  // namespace

// Zeros are stored whatever "zero_point" says: GPTQModel sets it to false for symmetric weights.
std::vector<Scheme> read_awq(const Json& config) {
  refuse_other_layouts(config);
  return read_gptq_style(config, kAwq);
}

}  // namespace warpfuse
