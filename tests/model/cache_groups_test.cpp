#include "model/cache_groups.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <string>

#include "core/error.h"
#include "support/random_model.h"

namespace warpfuse {
namespace {

constexpr int kContext = 1 << 17;

// As "window:caches" for each group, and with "×groups" for several of those in a row.
std::string groups_of(const test::Recipe& recipe, int max_context = kContext) {
  const ModelSpec spec = test::random_model(recipe);
  const CacheGroups result = group_caches(make_plan(spec), max_context);
  std::vector<std::string> names;
  for (int index = 0; index < result.count(); ++index) {
    const auto& [window, caches] = result.groups[index];
    EXPECT_TRUE(std::ranges::is_sorted(caches));
    for (const int cache : caches) {
      EXPECT_EQ(result.group_of[cache], index);
      EXPECT_TRUE(window == 0 || window == spec.layers[cache].window);
    }
    names.push_back(concat(window, ':', caches.size()));
  }
  std::string text;
  for (auto name = names.begin(); name != names.end();) {
    const auto count = std::count(name, names.end(), *name);
    text += concat(text.empty() ? "" : " ", *name, count > 1 ? concat("×", count) : "");
    name += count;
  }
  return text;
}

test::Sizes with_layers(int layers) { return {8, 8, 8, 1, 1, 8, layers, 8}; }

// The layers take `windows` in turn.
std::string groups_of(int layers, const std::vector<int>& windows, int max_context = kContext) {
  return groups_of({.sizes = with_layers(layers), .windows = windows}, max_context);
}

// Each `period`th layer is full. Its heads are twice as large, as in Gemma 4.
test::Recipe gemma4(int layers, int period, int windowed_heads, int full_heads) {
  test::Recipe recipe{
      .sizes = with_layers(layers),
      .windows = std::vector(period, 1024),
      .layer_sizes = std::vector<test::LayerSizes>(period, {{16, windowed_heads, 2}, 8})};
  recipe.windows.back() = 0;
  recipe.layer_sizes.back().heads = {16, full_heads, 4};
  return recipe;
}

TEST(CacheGroups, LayersThatAreAlikeMakeOne) {
  EXPECT_EQ(groups_of(32, {0}), "0:32");
  EXPECT_EQ(groups_of(32, {4096}), "4096:32");
  EXPECT_EQ(groups_of(32, {4096, 0}, 4096), "0:32");
}

TEST(CacheGroups, AreAsEqualAsCanBe) {
  EXPECT_EQ(groups_of(24, {128, 0}), "0:12 128:12");
  EXPECT_EQ(groups_of(62, {9, 9, 9, 9, 9, 0}), "0:10 9:9×4 9:8×2");
}

TEST(CacheGroups, StayFewThoughOneKindIsRare) {
  std::vector<int> windows(28, 9);
  windows[0] = 0;
  EXPECT_EQ(groups_of(28, windows), "0:1 9:2×13 9:1");
}

TEST(CacheGroups, AreEqualInBytesWhereTheirHeadsDiffer) {
  EXPECT_EQ(groups_of(gemma4(60, 6, 16, 4)), "0:10 1024:5×10") << "31B";
  EXPECT_EQ(groups_of(gemma4(48, 6, 8, 1)), "0:8 1024:2×20") << "12B";
  test::Recipe e2b = gemma4(35, 5, 1, 1);
  e2b.shared_layers = 20;
  EXPECT_EQ(groups_of(e2b), "0:3 1024:6×2");

  // Dealt in turn, the large windowed caches would all come to one group.
  test::Recipe uneven = gemma4(5, 5, 1, 2);
  uneven.layer_sizes[0].heads = uneven.layer_sizes[2].heads = {3, 3, 2};
  EXPECT_EQ(groups_of(uneven), "0:1 1024:2×2");
}

TEST(CacheGroups, RecurrentLayersHaveNoPartInThem) {
  EXPECT_EQ(groups_of(test::qwen35_like(with_layers(64), {1, 1, 8, 8}, 4)), "0:16");
  EXPECT_EQ(groups_of(test::qwen35_like(with_layers(3), {1, 1, 8, 8}, 4)), "0:0");
}

}  // namespace
}  // namespace warpfuse
