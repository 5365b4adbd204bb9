#include "model/cache_groups.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>

namespace warpfuse {
namespace {

// Each group costs every sequence a page table. Only more windows than this make more groups, and
// a grouping gives way to one with more of them only if it takes a twentieth more memory.
constexpr int kMostGroups = 24;
constexpr double kTolerableWaste = 1.05;

using CachesByWindow = std::map<int, std::vector<int>>;

// A cache that several stages read keeps what the widest of them sees. A drafter's keeps
// everything, since it may fall behind the model.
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

// Sizes are in elements of a token's keys, to which its bytes are proportional.
class Grouper {
 public:
  Grouper(const Plan& plan, int max_context)
      : kinds_(caches_by_window(plan, max_context)), max_context_(max_context) {
    for (const HeadShape& shape : plan.caches()) sizes_.push_back(shape.kv_heads * shape.head_size);
  }

  // From one group for each window on, with ever smaller pages.
  std::vector<CacheGroup> best_groups() const {
    std::vector<std::vector<CacheGroup>> options = {groups_within(INT64_MAX)};
    while (largest_of(options.back()) > std::ranges::max(sizes_)) {
      std::vector<CacheGroup> next = groups_within(largest_of(options.back()) - 1);
      if (std::ssize(next) > kMostGroups) break;
      options.push_back(std::move(next));
    }
    const auto memory = std::bind_front(&Grouper::memory_of, this);
    const double least = memory(std::ranges::min(options, {}, memory));
    return *std::ranges::find_if(
        options, [&](const auto& groups) { return memory(groups) <= kTolerableWaste * least; });
  }

 private:
  int64_t size_of(const CacheGroup& group) const {
    int64_t size = 0;
    for (const int cache : group.caches) size += sizes_[cache];
    return size;
  }

  int64_t largest_of(const std::vector<CacheGroup>& groups) const {
    return size_of(std::ranges::max(groups, {}, std::bind_front(&Grouper::size_of, this)));
  }

  // Of a sequence that fills the context, padding included.
  double memory_of(const std::vector<CacheGroup>& groups) const {
    double tokens = 0;
    for (const CacheGroup& group : groups) tokens += group.window > 0 ? group.window : max_context_;
    return tokens * static_cast<double>(largest_of(groups));
  }

  // The largest cache first, and each to the group that has least.
  std::vector<CacheGroup> deal(int window, std::vector<int> caches, int count) const {
    std::ranges::stable_sort(caches, std::greater(), [&](int cache) { return sizes_[cache]; });
    std::vector<CacheGroup> groups(count, {.window = window});
    for (const int cache : caches) {
      std::ranges::min_element(groups, {}, std::bind_front(&Grouper::size_of, this))
          ->caches.push_back(cache);
    }
    for (CacheGroup& group : groups) std::ranges::sort(group.caches);
    return groups;
  }

  // `page` has room for the largest cache.
  std::vector<CacheGroup> groups_within(int64_t page) const {
    std::vector<CacheGroup> all;
    for (const auto& [window, caches] : kinds_) {
      std::vector<CacheGroup> groups = deal(window, caches, 1);
      for (int count = 2; largest_of(groups) > page; ++count) groups = deal(window, caches, count);
      all.insert(all.end(), groups.begin(), groups.end());
    }
    return all;
  }

  CachesByWindow kinds_;
  int max_context_;
  std::vector<int> sizes_;  // by cache
};

}  // namespace

CacheGroups group_caches(const Plan& plan, int max_context) {
  const size_t caches = plan.caches().size();
  if (caches == 0) return {.groups = {CacheGroup{}}};
  CacheGroups result{Grouper(plan, max_context).best_groups(), std::vector<int>(caches)};
  for (int group = 0; group < result.count(); ++group) {
    for (const int cache : result.groups[group].caches) result.group_of[cache] = group;
  }
  return result;
}

}  // namespace warpfuse
