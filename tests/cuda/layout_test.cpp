// The index maps of packed matrices and of the cache. No GPU is needed.
#include "cuda/common/layout.h"

#include <gmock/gmock.h>

#include <set>

namespace warpfuse::cuda {
namespace {

TEST(Layout, MatrixFillsItsBlocksExactly) {
  constexpr int kTiles = 3;
  constexpr int kBlocks = 5;
  std::set<size_t> indices;
  for (int output = 0; output < kTiles * kBlockRows; ++output) {
    for (int input = 0; input < kBlocks * kBlockColumns; ++input) {
      const size_t index = index_in_matrix(output, input, kBlocks);
      ASSERT_EQ(index / kBlockElements, output / kBlockRows * kBlocks + input / kBlockColumns);
      indices.insert(index);
    }
  }
  EXPECT_EQ(indices.size(), kTiles * kBlocks * kBlockElements);
}

// The hardware's 128-byte mode XORs bits 4 to 6 of a byte address with bits 7 to 9.
TEST(Layout, BlockIsTheTensorCoresSwizzle) {
  for (int row = 0; row < kPageTokens; ++row) {
    for (int column = 0; column < kBlockColumns; ++column) {
      const int plain = row * kBlockRowBytes + column * 2;
      ASSERT_EQ(2 * index_in_block(row, column), plain ^ ((plain >> 7 & 7) << 4));
    }
  }
}

TEST(Layout, PairLiesEightRowsApart) {
  for (int pair = 0; pair < 40; ++pair) {
    EXPECT_EQ(index_in_matrix(2 * pair + 1, 77, 2) - index_in_matrix(2 * pair, 77, 2),
              8 * kBlockColumns);
  }
}

TEST(Layout, RowOrderPairsWhatAnEpilogueCombines) {
  const auto outputs = [](RowOrder order, int rows) {
    std::vector<int> result;
    for (int row = 0; row < rows; ++row) result.push_back(order.output_of(row));
    return result;
  };
  EXPECT_THAT(outputs({.first = 1, .stride = 2}, 3), testing::ElementsAre(1, 3, 5));
  EXPECT_THAT(outputs({.first = 12, .head_size = 6, .rotary_span = 6}, 8),
              testing::ElementsAre(12, 14, 16, 13, 15, 17, 18, 20));
  EXPECT_THAT(outputs({.head_size = 6, .rotary_span = 4}, 6),
              testing::ElementsAre(0, 2, 1, 3, 4, 5));
  EXPECT_THAT(outputs({.head_size = 4, .rotary_span = 4, .gated_heads = 2}, 16),
              testing::ElementsAre(0, 2, 1, 3, 8, 9, 10, 11, 4, 6, 5, 7, 12, 13, 14, 15));
}

TEST(Layout, CacheGivesEachElementItsOwnPlace) {
  const CacheLayout cache{.kv_heads = 3, .head_chunks = 2, .page_pitch = 12 * kChunkElements};
  std::vector<int> uses(2 * cache.page_pitch);
  for (int position = 0; position < 2 * kPageTokens; ++position) {
    for (int head = 0; head < 2 * cache.kv_heads; ++head) {
      const size_t start = cache.head_start(position / kPageTokens, head / 2, KeyOrValue{head % 2});
      for (int element = 0; element < cache.head_chunks * kBlockColumns; ++element) {
        ++uses.at(start + CacheLayout::index_in_head(position, element));
      }
    }
  }
  EXPECT_THAT(uses, testing::Each(1));
}

TEST(Layout, OffsetsPass32Bits) {
  EXPECT_EQ((CacheLayout{8, 2, 1 << 18}.head_start(1 << 16, 0, KeyOrValue::kKey)), size_t{1} << 34);
  EXPECT_EQ(index_in_matrix(1 << 20, 0, 128), size_t{1} << 33);
}

}  // namespace
}  // namespace warpfuse::cuda
