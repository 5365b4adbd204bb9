#include "checkpoint/quantized/row_major.h"

#include <algorithm>

#include "checkpoint/quantized/grouped_codes.h"
#include "checkpoint/quantized/words.h"

namespace warpfuse {
namespace {

// Signed codes and zeros become unsigned by one offset, which cancels.
class IntegerCodes : public GroupedCodes {
 public:
  explicit IntegerCodes(const StoredModule& module)
      : GroupedCodes(module), groups_(module.groups()) {
    const std::string_view name = module.layout().zeros;
    if (!module.scheme.needs_zeros && module.type_of(name).empty()) return;
    if (module.type_of(name) == "I8") {
      signed_zeros_ = module.per_block(name, "I8");
      check_signed_zeros(module);
    } else {
      packed_zeros_ =
          module.data(name, "I32", {ceil_div(module.blocks(), codes_per_word()), groups_});
    }
  }

 private:
  int offset() const { return 1 << (bits() - 1); }

  int zero(int block, int group) const final {
    if (packed_zeros_ != nullptr) {
      const uint32_t word = load_word(packed_zeros_, block * bits() / 32 * groups_ + group);
      return code_in(word, bits(), block & (codes_per_word() - 1));
    }
    if (signed_zeros_ == nullptr) return offset();
    return static_cast<int8_t>(signed_zeros_[block * groups_ + group]) + offset();
  }

  void check_signed_zeros(const StoredModule& module) const {
    for (const uint8_t byte : std::span(signed_zeros_, module.blocks() * groups_)) {
      if (const int zero = static_cast<int8_t>(byte); zero < -offset() || zero >= offset()) {
        fail<ModelError>(module.describe(module.layout().zeros), " holds ", zero,
                         ", which does not fit ", bits(), " bits", kCureForDamage);
      }
    }
  }

  int64_t groups_;
  // [block][group]. Symmetric weights need neither.
  const uint8_t* signed_zeros_ = nullptr;
  const uint8_t* packed_zeros_ = nullptr;  // a word holds several blocks of one group
};

class PackedIntegers final : public IntegerCodes {
 public:
  using IntegerCodes::IntegerCodes;

 private:
  void unpack(int first_row, int count, uint8_t* to) const override {
    const int64_t row_bytes = ceil_div(columns(), codes_per_word()) * kWordBytes;
    unpack_rows(codes() + first_row * row_bytes, bits(), count, columns(), to);
  }
};

class SignedBytes final : public IntegerCodes {
 public:
  using IntegerCodes::IntegerCodes;

 private:
  void unpack(int first_row, int count, uint8_t* to) const override {
    const int64_t size = columns();
    std::ranges::transform(std::span(codes() + first_row * size, count * size), to,
                           [](uint8_t code) -> uint8_t { return code ^ 0x80; });
  }
};

class Fp8Bytes final : public GroupedCodes {
 public:
  explicit Fp8Bytes(const StoredModule& module)
      : GroupedCodes(module), description_(module.describe(module.layout().codes)) {}

 private:
  void unpack(int first_row, int count, uint8_t* to) const override {
    constexpr uint8_t kNan = 0x7f;  // with either sign
    const int64_t size = columns();
    for (int row = first_row; row < first_row + count; ++row) {
      uint8_t largest = 0;
      for (const uint8_t code : std::span(codes() + row * size, size)) {
        largest = std::max<uint8_t>(largest, code & kNan);
        *to++ = code;
      }
      if (largest == kNan) {
        fail<ModelError>(description_, " holds a NaN in row ", row, kCureForDamage);
      }
    }
  }

  int zero(int /*block*/, int /*group*/) const override { return 0; }

  std::string description_;
};

std::vector<int64_t> packed_shape(int rows, int columns, int codes_per_word) {
  return {rows, ceil_div(columns, codes_per_word)};
}

std::vector<int64_t> plain_shape(int rows, int columns, int /*codes_per_word*/) {
  return {rows, columns};
}

constexpr Layout bytes(std::string_view type, std::string_view scales,
                       decltype(Layout::open) open) {
  return {.codes = "weight",
          .scales = scales,
          .zeros = "weight_zero_point",
          .groups = "weight_g_idx",
          .code_type = type,
          .code_shape = plain_shape,
          .groups_may_be_unset = true,
          .open = open};
}

}  // namespace

constexpr Layout kPackedIntegers = {.codes = "weight_packed",
                                    .scales = "weight_scale",
                                    .zeros = "weight_zero_point",
                                    .groups = "weight_g_idx",
                                    .code_type = "I32",
                                    .code_shape = packed_shape,
                                    .groups_may_be_unset = true,
                                    .open = open_as<PackedIntegers>};
constexpr Layout kSignedBytes = bytes("I8", "weight_scale", open_as<SignedBytes>);
constexpr Layout kFp8Bytes = bytes("F8_E4M3", "weight_scale", open_as<Fp8Bytes>);
constexpr Layout kFp8BytesScaleInv = bytes("F8_E4M3", "weight_scale_inv", open_as<Fp8Bytes>);

}  // namespace warpfuse
