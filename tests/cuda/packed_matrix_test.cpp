// Where a quantised matrix's codes and scales lie. No GPU is needed.
#include "cuda/common/packed_matrix.h"

#include <gmock/gmock.h>

#include <vector>

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {
namespace {

template <class Visitor>
void for_each_format(Visitor visit) {
  for (const QuantType codes : {QuantType::kInt4, QuantType::kInt8}) {
    for (int size = kSmallestGroup; size <= kLargestGroup; size *= 2) {
      SCOPED_TRACE(testing::Message() << name_of(codes) << " in groups of " << size);
      visit(WeightFormat{codes, size}, TileLayout::of({codes, size}, 2));
    }
  }
}

// Eleven blocks leave most formats a short last group.
TEST(PackedMatrix, CodesAndScalesUseEveryBitOnce) {
  for_each_format([](WeightFormat format, TileLayout layout) {
    PackedMatrix matrix{nullptr, 2, 11, layout};
    std::vector<uint32_t> words(matrix.tiles * matrix.tile_bytes() / 4);
    matrix.data = words.data();
    const auto claim = [&](const uint32_t* word, uint32_t bits) {
      uint32_t& claimed = words.at(word - words.data());
      ASSERT_EQ(claimed & bits, 0);
      claimed |= bits;
    };
    for (int output = 0; output < matrix.tiles * kBlockRows; ++output) {
      for (int input = 0; input < matrix.padded_inputs(); ++input) {
        const auto [word, shift] = matrix.code_of(output, input);
        claim(word, ((1U << bits_of(format.type)) - 1) << shift);
        const int first = input - input % format.group_size;
        ASSERT_EQ(matrix.scale_of(output, input), matrix.scale_of(output, first));
        if (input == first) claim(&matrix.scale_of(output, input)->word, ~0U);
      }
    }
    EXPECT_THAT(words, testing::Each(~0U));
  });
}

TEST(PackedMatrix, StoredTypesUseEveryBitOnce) {
  using enum QuantType;
  for (const auto& [format, bits_per_weight] : {std::pair{WeightFormat{kMxfp4, 32}, 4.25},
                                                {{kNvfp4, 512}, 5},
                                                {{kQ2K, 256}, 5},
                                                {{kQ4K, 256}, 5},
                                                {{kQ5K, 256}, 6},
                                                {{kQ6K, 256}, 7},
                                                {{kQ4K, 32}, 6.5},
                                                {{kQ5K, 32}, 6.5}}) {
    SCOPED_TRACE(name_of(format.type));
    PackedMatrix matrix{nullptr, 2, 3, TileLayout::of(format, 2)};
    std::vector<uint8_t> bytes(matrix.tiles * matrix.tile_bytes());
    ASSERT_EQ(8.0 * bytes.size() / (matrix.tiles * matrix.blocks * kBlockElements),
              bits_per_weight);
    matrix.data = bytes.data();
    const auto claim = [&](const void* place, int shift, int bits) {
      for (int bit = shift; bit < shift + bits; ++bit) {
        uint8_t& claimed = bytes.at(static_cast<const uint8_t*>(place) - bytes.data() + bit / 8);
        ASSERT_EQ(claimed >> bit % 8 & 1, 0);
        claimed |= 1 << bit % 8;
      }
    };
    for (int output = 0; output < matrix.tiles * kBlockRows; ++output) {
      for (int input = 0; input < matrix.padded_inputs(); ++input) {
        const CodePlace low = matrix.code_of(output, input);
        const CodePlace high = matrix.high_bits_of(output, input);
        claim(low.word, low.shift, 4);
        claim(high.word, high.shift, matrix.layout.bits() - 4);
        if (input % std::min(format.group_size, kBlockColumns) != 0) continue;
        format.type == kMxfp4 ? claim(matrix.e8m0_of(output, input), 0, 8)
                              : claim(matrix.group_scale_of(output, input), 0, 32);
        if (format.type != kMxfp4 && input % kBlockColumns == 0)
          claim(matrix.subscales_of(output, input), 0, 32);
      }
    }
    EXPECT_THAT(bytes, testing::Each(0xff));
  }
}

// The loader copies rounds as plain bytes, and a warp finds its block at one offset in each.
TEST(PackedMatrix, EveryRoundHasTheSameAlignedLayout) {
  for_each_format([](WeightFormat /*format*/, TileLayout layout) {
    const int round_bytes = layout.bytes(kWorkerWarps);
    EXPECT_EQ(buffer_bytes_for(layout) % kBlockRowBytes, 0);
    for (int block = 0; block < 3 * kWorkerWarps; ++block) {
      EXPECT_EQ(layout.bytes(block + 1) % 16, 0);
      EXPECT_EQ(layout.block_offset(block + kWorkerWarps),
                layout.block_offset(block) + round_bytes);
      EXPECT_EQ(layout.scales_offset(block + kWorkerWarps),
                layout.scales_offset(block) + round_bytes);
    }
  });
}

}  // namespace
}  // namespace warpfuse::cuda
