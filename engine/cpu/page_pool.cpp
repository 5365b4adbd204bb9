#include "cpu/page_pool.h"

#include <algorithm>
#include <stdexcept>

#include "core/error.h"
#include "cpu/recurrence.h"
#include "model/cache_groups.h"

namespace warpfuse::cpu {
namespace {

// A group's caches follow each other in a page.
std::vector<KvPool> lay_out_caches(const Plan& plan, const BackendConfig& config) {
  const CacheGroups groups = group_caches(plan, config.max_context);
  std::vector<size_t> ends(groups.count());
  std::vector<KvPool> caches;
  for (const HeadShape& shape : plan.caches()) {
    const int group = groups.group_of[caches.size()];
    ends[group] = caches.emplace_back(shape, config, group, ends[group]).end_in_page();
  }
  return caches;
}

size_t cache_page_bytes(const std::vector<KvPool>& caches) {
  size_t bytes = 0;
  for (const KvPool& cache : caches) bytes = std::max(bytes, cache.end_in_page());
  return bytes;
}

size_t largest_block_bytes(const Plan& plan) {
  size_t floats = 0;
  for (const Stage& stage : plan.stages) {
    if (const auto* step = std::get_if<Recurrence>(&stage))
      floats = std::max(floats, block_floats(step->rule.shape));
  }
  return round_up(sizeof(float) * floats, Arena::kAlignment);
}

int blocks_per_page(const Plan& plan, const BackendConfig& config) {
  if (plan.state_blocks() == 0) return 0;
  if (config.state_pages < 1) fail<std::logic_error>("a Recurrence needs `state_pages`");
  return ceil_div(plan.state_blocks(), config.state_pages);
}

}  // namespace

int state_pages(const Plan& plan, const BackendConfig& config) {
  if (plan.state_blocks() == 0) return 0;
  const size_t fitting = cache_page_bytes(lay_out_caches(plan, config)) / largest_block_bytes(plan);
  return ceil_div(plan.state_blocks(), std::max(static_cast<int>(fitting), 1));
}

PagePool::PagePool(const Plan& plan, const BackendConfig& config, Arena& arena)
    : caches_(lay_out_caches(plan, config)),
      block_bytes_(largest_block_bytes(plan)),
      blocks_per_page_(blocks_per_page(plan, config)),
      page_bytes_(std::max(cache_page_bytes(caches_), blocks_per_page_ * block_bytes_)),
      data_(arena.allocate<std::byte>(page_bytes_ * config.pages)) {
  for (KvPool& cache : caches_) cache.attach(data_, page_bytes_);
}

}  // namespace warpfuse::cpu
