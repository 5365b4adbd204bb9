// GPTQ, as AutoGPTQ and GPTQModel write it. A word holds consecutive inputs of one output.
#include "checkpoint/quantized/gptq_style.h"
#include "checkpoint/quantized/grouped_codes.h"
#include "checkpoint/quantized/words.h"

namespace warpfuse {
namespace {

class GptqCodes final : public GroupedCodes {
 public:
  GptqCodes(const StoredModule& module, int version)
      : GroupedCodes(module),
        zero_words_(ceil_div(rows(), codes_per_word())),
        zeros_(module.data(module.layout().zeros, "I32", {module.groups(), zero_words_})) {
    // Version 1 takes one off each zero. GPTQModel does so to the whole word, so that a zero of 0
    // borrows from the next, and adding to the whole word undoes that.
    if (version == 1) zero_offsets_ = bits() == 4 ? 0x11111111 : 0x01010101;
    if (module.scheme.middle_zeros) check_version(module, version);
  }

 private:
  // Read as the wrong version, a symmetric matrix has every zero one off the middle code. Other
  // zeros pass, since the libraries use them as they are whatever `sym` says.
  void check_version(const StoredModule& module, int version) const {
    const int misread = (1 << (bits() - 1)) + (version == 1 ? 1 : -1);
    for (int group = 0; group < module.groups(); ++group) {
      for (int row = 0; row < rows(); ++row) {
        if (zero(row, group) != misread) return;
      }
    }
    fail<ModelError>(module.describe(module.layout().zeros), " holds the symmetric zeros of ",
                     "GPTQ's other version; set \"checkpoint_format\" to \"",
                     version == 1 ? "gptq_v2" : "gptq", "\" in the quantisation config");
  }

  void unpack(int first_row, int count, uint8_t* to) const override {
    const std::vector<uint32_t> words =
        transpose_words(codes(), ceil_div(columns(), codes_per_word()), rows(), first_row, count);
    unpack_rows(reinterpret_cast<const uint8_t*>(words.data()), bits(), count, columns(), to);
  }

  int zero(int row, int group) const override {
    const uint32_t word = load_word(zeros_, group * zero_words_ + row * bits() / 32);
    return code_in(word + zero_offsets_, bits(), row & (codes_per_word() - 1));
  }

  int64_t zero_words_;    // in each group
  const uint8_t* zeros_;  // [group][row], packed
  uint32_t zero_offsets_ = 0;
};

std::vector<int64_t> gptq_shape(int rows, int columns, int codes_per_word) {
  return {ceil_div(columns, codes_per_word), rows};
}

template <int kVersion>
constexpr Layout kGptq = {.codes = "qweight",
                          .scales = "scales",
                          .zeros = "qzeros",
                          .groups = "g_idx",
                          .code_type = "I32",
                          .code_shape = gptq_shape,
                          .transposed_scales = true,
                          .open = open_as<GptqCodes, kVersion>};

const Layout& read_layout(const Json& config) {
  constexpr std::string_view kRefusal = "which is not supported; use a gptq or gptq_v2 model";
  if (config["is_marlin_format"].value_or(false)) config["is_marlin_format"].reject(kRefusal);
  const Json format = setting(config, {"checkpoint_format", "format"});
  const std::string name = read_name(format, "gptq");
  if (name != "gptq" && name != "gptq_v2") format.reject(kRefusal);
  return name == "gptq" ? kGptq<1> : kGptq<2>;
}

}  // namespace

std::vector<Scheme> read_gptq(const Json& config) {
  return read_gptq_style(config, read_layout(config));
}

}  // namespace warpfuse
