#include "model/cache_groups.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>

namespace warpfuse {
namespace {

// Each group costs every sequence a page table. Only more windows than this make more groups.
constexpr int kMostGroups = 8;

using CachesByWindow = std::map<int, std::vector<int>>;

// A cache that several stages read keeps what the widest of them sees.
CachesByWindow caches_by_window(const Plan& plan, int max_context) {
  std::vector<int> reach(plan.caches().size());
  for (const Stage& stage : plan.stages) {
    const auto* attention = std::get_if<Attention>(&stage);
    if (attention == nullptr) continue;
    int& widest = reach[attention->cache];
    widest = std::max(widest, attention->window > 0 ? attention->window : max_context);
  }
  CachesByWindow kinds;
  for (int cache = 0; cache < std::ssize(reach); ++cache) {
    kinds[reach[cache] < max_context ? reach[cache] : 0].push_back(cache);
  }
  return kinds;
}

int groups_for(const std::vector<int>& caches, int group_size) {
  return ceil_div(static_cast<int>(caches.size()), group_size);
}

// The most layers in a group. It is the size at which a whole context takes the least memory,
// padding included, and the largest of those.
int best_group_size(const CachesByWindow& kinds, int layers, int max_context) {
  int best = layers;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int size = layers; size > 0; --size) {
    int groups = 0;
    int64_t memory = 0;
    for (const auto& [window, caches] : kinds) {
      groups += groups_for(caches, size);
      memory += int64_t{groups_for(caches, size)} * size * (window > 0 ? window : max_context);
    }
    if (groups <= kMostGroups && memory < least) best = size, least = memory;
  }
  return best;
}

}  // namespace

CacheGroups group_caches(const Plan& plan, int max_context) {
  const CachesByWindow kinds = caches_by_window(plan, max_context);
  const auto layers = static_cast<int>(plan.caches().size());
  const int size = best_group_size(kinds, layers, max_context);
  CacheGroups result{.group_of = std::vector<int>(layers)};
  for (const auto& [window, caches] : kinds) {
    const int first = result.count();
    const int groups = groups_for(caches, size);
    result.groups.resize(first + groups, {.window = window});
    for (int index = 0; index < std::ssize(caches); ++index) {
      const int group = first + index % groups;
      result.groups[group].caches.push_back(caches[index]);
      result.group_of[caches[index]] = group;
    }
  }
  if (result.groups.empty()) result.groups.emplace_back();
  return result;
}

}  // namespace warpfuse
