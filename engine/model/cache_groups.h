// Parts a plan's caches into groups that each have a page table, as vLLM's hybrid KV cache does.
#pragma once

#include <vector>

#include "model/plan.h"

namespace warpfuse {

// A page holds kPageTokens tokens of every cache of one group. All groups take their pages from one
// pool, so a page has the size that the largest group needs.
struct CacheGroup {
  int window = 0;           // that its layers share; 0 if they see the whole context
  std::vector<int> caches;  // indices into Plan::caches(), ascending
};

struct CacheGroups {
  std::vector<CacheGroup> groups;  // at least one, in ascending order of `window`
  std::vector<int> group_of;       // by cache

  int count() const { return static_cast<int>(groups.size()); }
};

// A window of `max_context` or more counts as none. Layers that are all alike make one group, and
// so does a plan with no cache.
CacheGroups group_caches(const Plan& plan, int max_context);

}  // namespace warpfuse
