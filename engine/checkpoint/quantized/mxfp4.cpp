// MXFP4 as gpt-oss stores it: 32 inputs are a block of 16 bytes, low nibbles first, and share a
// scale in E8M0.
#include "checkpoint/quantized/grouped_codes.h"
#include "checkpoint/quantized/words.h"

namespace warpfuse {
namespace {

constexpr int kMxBlockInputs = 32;
constexpr int kMxBlockBytes = 16;

class Mxfp4Blocks final : public GroupedCodes {
 public:
  using GroupedCodes::GroupedCodes;

 private:
  void unpack(int first_row, int count, uint8_t* to) const override {
    const int64_t row_bytes = int64_t{ceil_div(columns(), kMxBlockInputs)} * kMxBlockBytes;
    for (int row = first_row; row < first_row + count; ++row, to += columns()) {
      unpack_rows(codes() + row * row_bytes, bits(), 1, columns(), to);
    }
  }

  int zero(int /*block*/, int /*group*/) const override { return 0; }
};

std::vector<int64_t> mxfp4_shape(int rows, int columns, int /*codes_per_word*/) {
  return {rows, ceil_div(columns, kMxBlockInputs), kMxBlockBytes};
}

constexpr Layout kMxfp4Blocks = {.codes = "weight_blocks",
                                 .scales = "weight_scales",
                                 .code_type = "U8",
                                 .code_shape = mxfp4_shape,
                                 .byte_scales = true,
                                 .open = open_as<Mxfp4Blocks>};

}  // namespace

std::vector<Scheme> read_mxfp4(const Json& config) {
  return {{.layout = &kMxfp4Blocks,
           .type = QuantType::kMxfp4,
           .group_size = kMxBlockInputs,
           .group_setting = config["quant_method"]}};
}

}  // namespace warpfuse
