#include "model/cache_groups.h"

#include <gmock/gmock.h>

#include <string>

#include "core/error.h"
#include "support/random_model.h"

namespace warpfuse {
namespace {

// As "window:layers" for each group, where the layers take `windows` in turn.
std::string groups_of(int layers, const std::vector<int>& windows, int max_context = 1 << 17) {
  const ModelSpec spec =
      test::random_model({.sizes = {8, 8, 8, 1, 1, 8, layers, 8}, .windows = windows});
  const CacheGroups result = group_caches(make_plan(spec), max_context);
  std::string text;
  for (int index = 0; index < result.count(); ++index) {
    const auto& [window, caches] = result.groups[index];
    for (const int cache : caches) {
      EXPECT_EQ(result.group_of[cache], index);
      EXPECT_TRUE(window == 0 || window == spec.layers[cache].window);
    }
    text += concat(text.empty() ? "" : " ", window, ':', caches.size());
  }
  return text;
}

TEST(CacheGroups, LayersThatAreAlikeMakeOne) {
  EXPECT_EQ(groups_of(32, {0}), "0:32");
  EXPECT_EQ(groups_of(32, {4096}), "4096:32");
  EXPECT_EQ(groups_of(32, {4096, 0}, 4096), "0:32");
}

TEST(CacheGroups, AreAsEqualAsCanBe) {
  EXPECT_EQ(groups_of(24, {128, 0}), "0:12 128:12");
  EXPECT_EQ(groups_of(62, {9, 9, 9, 9, 9, 0}), "0:10 9:9 9:9 9:9 9:9 9:8 9:8");
}

TEST(CacheGroups, StayFewThoughOneKindIsRare) {
  std::vector<int> windows(28, 9);
  windows[0] = 0;
  EXPECT_EQ(groups_of(28, windows), "0:1 9:4 9:4 9:4 9:4 9:4 9:4 9:3");
}

}  // namespace
}  // namespace warpfuse
