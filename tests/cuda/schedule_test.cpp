// The decode kernel's division of work. No GPU is needed.
#include "cuda/decode/schedule.h"

#include <gmock/gmock.h>

#include <map>
#include <random>

namespace warpfuse::cuda {
namespace {

TEST(Schedule, DivisorIsExact) {
  for (int divisor = 1; divisor <= 256; ++divisor) {
    const Divisor fast = Divisor::of(divisor);
    for (const int quotient : {0, 1, 2, 127, 4096, 32000}) {
      ASSERT_EQ(fast.divide(quotient * divisor), quotient) << divisor;
      ASSERT_EQ(fast.divide(quotient * divisor + divisor - 1), quotient) << divisor;
    }
  }
}

TEST(Schedule, EachTileIsTakenOnce) {
  for (const int ctas : {1, 7, 132}) {
    for (const int tiles : {4, 132, 530, 8016}) {
      const PackedMatrix matrix{nullptr, tiles, 1};
      std::vector<int> taken(tiles);
      for (int cta = 0; cta < ctas; ++cta) {
        const CtaRank place = CtaRank::of(cta, ctas, ctas / 3);
        for (int first = place.rank; first < tiles; first += 4 * ctas) {
          for (int i = 0; i < tiles_in_group(first, matrix, place); ++i)
            ++taken.at(first + i * ctas);
        }
      }
      EXPECT_THAT(taken, testing::Each(1)) << tiles << " tiles on " << ctas;
    }
  }
}

TEST(Schedule, OneRowMultipliesEachBlockOfEachChosenExpertOnce) {
  constexpr int kTiles = 4;
  for (const bool gated : {true, false}) {
    for (int chosen = 1; chosen <= kMaxChosenExperts; ++chosen) {
      for (const int blocks : {1, 8, 11, 12, 45, 224}) {
        ExpertsOp op{.matrix = {nullptr, kTiles, blocks},
                     .tiles = Divisor::of(kTiles),
                     .chosen = Divisor::of(chosen),
                     .gated = gated};
        choose_chains(op);
        std::vector<int> taken(chosen * kTiles * blocks);
        for (int tile = 0; tile < output_tiles(op); ++tile) {
          for (int index = 0; index < tile_rounds(op) * kWorkerWarps; ++index) {
            const ExpertChain chain = ExpertChain::of(op, tile, index);
            ASSERT_EQ(chain.first_block % kMostPieceBlocks, 0);
            for (int block = 0; block < chain.blocks; ++block)
              ++taken.at((chain.rank * kTiles + chain.tile) * blocks + chain.first_block + block);
          }
        }
        EXPECT_THAT(taken, testing::Each(1)) << chosen << " experts of " << blocks << " blocks";
      }
    }
  }
}

TEST(Schedule, EachHeadReadsEachVisiblePageOnceInItsFixedSplit) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 200; ++trial) {
    const int kv_heads = up_to(4);
    const int group = up_to(20);
    const int items = ceil_div(group, kItemHeads);
    const int window = trial % 2 == 0 ? 0 : up_to(700);
    const AttentionOp op{.window = window,
                         .group_items = Divisor::of(items),
                         .split_items = Divisor::of(items * kv_heads),
                         .group_heads = group};
    const int ctas = up_to(140);

    std::vector<Row> rows(up_to(5));
    std::map<std::tuple<int, int, int>, int> expected;
    for (int row = 0; row < std::ssize(rows); ++row) {
      const int position = rows[row].position = up_to(1500) - 1;
      const int first = window == 0 ? 0 : std::max(position + 1 - window, 0);
      for (int page = first / kPageTokens; page <= position / kPageTokens; ++page) {
        for (int head = 0; head < kv_heads * group; ++head) expected[{row, head, page}] = 1;
      }
    }

    std::map<std::tuple<int, int, int>, int> read;
    const auto record = [&](const AttentionItem& item) {
      for (int head = item.first_head; head < item.first_head + item.heads; ++head) {
        EXPECT_EQ(head / group, item.kv_head);
        for (int page = item.first_page; page <= item.last_page; ++page) {
          EXPECT_EQ(page / kSplitPages, item.split);
          ++read[{item.row, head, page}];
        }
      }
    };
    for (int rank = 0; rank < ctas; ++rank) {
      for_each_attention_item(op, rows.data(), std::ssize(rows), {rank, ctas}, record);
    }
    ASSERT_TRUE(read == expected) << "trial " << trial;
  }
}

}  // namespace
}  // namespace warpfuse::cuda
