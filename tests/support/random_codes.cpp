#include "support/random_codes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "quant/coded_rows.h"

namespace warpfuse::test {
namespace {

class RandomCodes final : public StoredCodes {
 public:
  RandomCodes(const Header& header, uint64_t seed)
      : StoredCodes(header),
        state_(mix_bits(seed)),
        codes_(static_cast<size_t>(header.rows) * header.columns) {
    const bool per_channel = header.format.per_channel;
    const int size = per_channel ? header.columns : header.format.group_size;
    const int repeats = per_channel ? header.format.groups(header.columns) : 1;
    for (size_t start = 0; start < codes_.size(); start += header.columns) {
      for (int first = 0; first < header.columns; first += size) {
        const int count = std::min(size, header.columns - first);
        scales_.insert(scales_.end(), repeats,
                       fill_group(std::span(codes_).subspan(start + first, count)));
      }
    }
  }

  void read(int first_row, int count, CodedRows to) const override {
    const size_t columns = header().columns;
    const size_t groups = header().format.groups(header().columns);
    std::copy_n(codes_.data() + first_row * columns, count * columns, to.codes);
    std::copy_n(scales_.data() + first_row * groups, count * groups, to.scales);
    const size_t subscales = header().format.subscales(header().columns);
    std::copy_n(subscales_.data() + first_row * subscales, count * subscales, to.subscales);
  }

 private:
  int below(int limit) { return static_cast<int>(mix_bits(state_++) % limit); }

  // Most are near the middle, as real ones are.
  int integer_zero() {
    if (header().format.per_channel) return kMiddleCode;
    return below(8) == 0 ? below(256) : 104 + below(40);
  }

  GroupScale fill_group(std::span<uint8_t> codes) {
    const QuantType kind = header().format.type;
    if (traits_of(kind).scales != ScaleKind::kGroup) return fill_blocks(codes);
    const int zero = kind == QuantType::kFp8 ? 0 : integer_zero();
    float squares = 1;  // not 0, whatever the codes
    for (uint8_t& code : codes) {
      code = kind == QuantType::kFp8 ? below(0x7f) + 0x80 * below(2) : below(1 << bits_of(kind));
      squares += level_of(kind, code, zero) * level_of(kind, code, zero);
    }
    const float size = static_cast<float>(500 + below(1000)) / 1000;
    const float scale = size * std::sqrt(codes.size() / squares / header().columns);
    return GroupScale::of(below(4) == 0 ? -scale : scale, zero);
  }

  GroupScale fill_blocks(std::span<uint8_t> codes) {
    const WeightFormat format = header().format;
    const QuantTraits traits = traits_of(format.type);
    const auto count = static_cast<int>(codes.size());
    for (uint8_t& code : codes) code = below(1 << traits.bits);
    const size_t first = subscales_.size();
    const int largest = format.type == QuantType::kQ2K ? 15 : 255;
    for (int index = 0; index < format.subscales(count); ++index) {
      subscales_.push_back(traits.scales == ScaleKind::kE4m3 ? below(0x7f) + 0x80 * below(2)
                                                             : below(largest + 1));
    }

    // Most minima centre their codes, as real ones do. Otherwise a matrix would be little more than
    // its subgroups' offsets, and a model of such low rank magnifies every rounding.
    for (size_t index = first; traits.scales == ScaleKind::kAffine && index < subscales_.size();
         index += 2) {
      if (below(8) > 0)
        subscales_[index + 1] = std::min(subscales_[index] * (13 + below(5)) / 16, largest);
    }

    const auto scale_of = [&](float scale) {
      if (traits.scales == ScaleKind::kPowerOfTwo)
        return GroupScale::of_e8m0(127 + std::lrint(std::log2(std::abs(scale))));
      if (traits.scales == ScaleKind::kE4m3) return GroupScale{bits_as<uint32_t>(scale)};
      if (traits.scales == ScaleKind::kSigned) return GroupScale::of(scale, 1 << (traits.bits - 1));
      return GroupScale::of_halves(float_to_f16(scale),
                                   float_to_f16(scale * (1 << traits.bits) / 2));
    };
    GroupScale one = scale_of(1);
    std::vector<float> weights(count);
    dequantize(format, {codes.data(), &one, subscales_.data() + first}, count, weights.data());
    const float squares = std::inner_product(weights.begin(), weights.end(), weights.begin(), 1.0F);
    const float size = static_cast<float>(500 + below(1000)) / (below(4) == 0 ? -1000 : 1000);
    return scale_of(size * std::sqrt(count / squares / header().columns));
  }

  uint64_t state_;
  std::vector<uint8_t> codes_;
  std::vector<GroupScale> scales_;
  std::vector<uint8_t> subscales_;
};

}  // namespace

Matrix random_codes(const StoredCodes::Header& header, uint64_t seed) {
  return Matrix(std::make_shared<RandomCodes>(header, seed));
}

std::vector<int32_t> random_order(int count, uint64_t seed) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int32_t index) { return mix_bits(mix_bits(seed) + index); });
  return order;
}

}  // namespace warpfuse::test
