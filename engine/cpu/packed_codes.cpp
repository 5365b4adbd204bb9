#include "cpu/packed_codes.h"

#include <algorithm>
#include <cstring>

namespace warpfuse::cpu {
namespace {

constexpr int kColumnsPerQuad = sizeof(uint32_t);

// The same bits in both halves of a word.
constexpr uint32_t low_bits_of_halves(int count) { return ((1U << count) - 1) * 0x10001U; }

// Loading a stored model spends most of its time here. Once the rows are side by side, the compiler
// works on several at once.
template <QuantType kType>
void pack_words(const uint8_t* codes, size_t stride, uint32_t* to) {
  constexpr int kColumns = block_columns(kType);
  constexpr int kWords = place_of(kType, kColumns).word;
  uint32_t quads[kColumns / kColumnsPerQuad][kPanelRows];
  for (int row = 0; row < kPanelRows; ++row) {
    for (size_t quad = 0; quad < std::size(quads); ++quad) {
      std::memcpy(&quads[quad][row], codes + row * stride + quad * kColumnsPerQuad,
                  kColumnsPerQuad);
    }
  }
  for (int row = 0; row < kPanelRows; ++row) {
    uint32_t words[kWords] = {};
#pragma GCC unroll 16
    for (int column = 0; column < kColumns; column += 2) {
      const uint32_t bytes = quads[column / kColumnsPerQuad][row] >> column % kColumnsPerQuad * 8;
      const uint32_t pair = (bytes & 0xffU) | (bytes & 0xff00U) << 8;
      const auto [word, shift] = place_of(kType, column);
      const int room = kHalfWordBits - shift;
      if (room >= bits_of(kType)) {
        words[word] |= pair << shift;
      } else {
        words[word] |= (pair & low_bits_of_halves(room)) << shift;
        words[word + 1] |= pair >> room & low_bits_of_halves(shift);
      }
    }
    for (int word = 0; word < kWords; ++word) to[word * kPanelRows + row] = words[word];
  }
}

// [row][column] becomes [column][row].
void pack_bytes(const uint8_t* bytes, size_t stride, int columns, uint8_t* to) {
  for (int column = 0; column < columns; ++column) {
    for (int row = 0; row < kPanelRows; ++row) *to++ = bytes[row * stride + column];
  }
}

template <QuantType kType>
void pack_blocks(CodedRows source, const PackedMatrix& panel) {
  constexpr int kColumns = block_columns(kType);
  constexpr int kSubscales = traits_of(kType).subscales();
  const size_t row_subscales = panel.format.subscales(panel.columns);
  uint8_t padded[kPanelRows][kColumns] = {};
  for (int column = 0; column < panel.columns; column += kColumns) {
    auto* block = panel.block_at<kType, uint8_t>(column);
    pack_bytes(source.subscales + column / kColumns * kSubscales, row_subscales, kSubscales, block);

    const uint8_t* codes = source.codes + column;
    size_t stride = panel.columns;
    if (const int left = panel.columns - column; left < kColumns) {
      for (int row = 0; row < kPanelRows; ++row)
        std::copy_n(codes + row * stride, left, padded[row]);
      codes = padded[0], stride = kColumns;
    }
    if constexpr (lies_in_words(kType)) {
      pack_words<kType>(codes, stride, reinterpret_cast<uint32_t*>(block + subscale_bytes(kType)));
    } else {
      pack_bytes(codes, stride, kColumns, block);
    }
  }
}

template <QuantType kType>
void unpack_blocks(const uint8_t* block, int row, int columns, CodedRows to) {
  constexpr int kColumns = block_columns(kType);
  constexpr int kBits = bits_of(kType);
  for (int first = 0; first < columns; first += kColumns, block += kColumns * column_bytes(kType)) {
    for (int index = 0; index < traits_of(kType).subscales(); ++index) {
      *to.subscales++ = block[index * kPanelRows + row];
    }
    const auto* words = reinterpret_cast<const uint32_t*>(block + subscale_bytes(kType)) + row;
    for (int column = 0; column < std::min(kColumns, columns - first); ++column) {
      if constexpr (lies_in_words(kType)) {
        const auto half = [&](ptrdiff_t word) {
          return words[word * kPanelRows] >> column % 2 * kHalfWordBits & 0xffffU;
        };
        const auto [word, shift] = place_of(kType, column);
        const uint32_t next = shift + kBits > kHalfWordBits ? half(word + 1) : 0;
        *to.codes++ = (half(word) | next << kHalfWordBits) >> shift & ((1U << kBits) - 1);
      } else {
        *to.codes++ = block[column * kPanelRows + row];
      }
    }
  }
}

void pack_scale(ScaleKind kind, GroupScale scale, std::byte* scales, int row) {
  if (kind == ScaleKind::kPowerOfTwo) {
    scales[row] = std::byte{scale.e8m0()};
  } else if (kind == ScaleKind::kAffine) {
    auto* halves = reinterpret_cast<uint16_t*>(scales);
    halves[row] = scale.word & 0xffffU;
    halves[kPanelRows + row] = scale.word >> kHalfWordBits;
  } else {
    reinterpret_cast<GroupScale*>(scales)[row] = scale;
  }
}

GroupScale unpack_scale(ScaleKind kind, const std::byte* scales, int row) {
  if (kind == ScaleKind::kPowerOfTwo) return GroupScale::of_e8m0(static_cast<uint8_t>(scales[row]));
  if (kind != ScaleKind::kAffine) return reinterpret_cast<const GroupScale*>(scales)[row];
  const auto* halves = reinterpret_cast<const uint16_t*>(scales);
  return GroupScale::of_halves(halves[row], halves[kPanelRows + row]);
}

}  // namespace

void pack_codes(CodedRows source, const PackedMatrix& panel) {
  const int groups = panel.format.groups(panel.columns);
  with_quant_type(panel.format.type, [&]<QuantType kType>() {
    if constexpr (kType != QuantType::kNone) {
      for (int group = 0; group < groups; ++group) {
        auto* scales = panel.scales_at<kType, std::byte>(group * panel.format.group_size);
        for (int row = 0; row < kPanelRows; ++row) {
          pack_scale(traits_of(kType).scales, source.scales[row * groups + group], scales, row);
        }
      }
      pack_blocks<kType>(source, panel);
    }
  });
}

void unpack_group(const PackedMatrix& matrix, int row, int column, CodedRows to) {
  const PackedMatrix panel = matrix.slice_panels(row / kPanelRows, 1);
  const int columns = std::min(panel.format.group_size, panel.columns - column);
  with_quant_type(panel.format.type, [&]<QuantType kType>() {
    if constexpr (kType != QuantType::kNone) {
      *to.scales = unpack_scale(traits_of(kType).scales, panel.scales_at<kType, std::byte>(column),
                                row % kPanelRows);
      unpack_blocks<kType>(panel.block_at<kType, uint8_t>(column), row % kPanelRows, columns, to);
    }
  });
}

}  // namespace warpfuse::cpu
