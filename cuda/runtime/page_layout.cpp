#include "cuda/runtime/page_layout.h"

#include <algorithm>
#include <map>

#include "cuda/common/delta_state.h"

namespace warpfuse::cuda {
namespace {

bool is_padded(const HeadShape& shape) {
  return shape.head_size < chunks_of(shape.head_size) * kBlockColumns;
}

CacheLayout layout_of(const HeadShape& shape, const BackendConfig& config) {
  return {.kv_heads = shape.kv_heads,
          .head_chunks = chunks_of(shape.head_size),
          .fp8 = config.fp8_cache};
}

}  // namespace

int PageLayout::state_pages(const Plan& plan, const BackendConfig& config) {
  const std::vector<HeadShape> shapes = plan.caches();
  size_t room = 0;
  for (const CacheGroup& group : group_caches(plan, config.max_context).groups) {
    size_t bytes = 0;
    for (const int cache : group.caches) {
      const CacheLayout layout = layout_of(shapes[cache], config);
      if (!is_padded(shapes[cache]))
        bytes += size_t{kChunkElements} * layout.page_chunks() *
                 layout.element_bytes(size_of(config.dtype));
    }
    room = std::max(room, bytes);
  }
  const auto blocks = static_cast<int>(room / state_block_bytes(size_of(config.dtype)));
  return ceil_div(plan.state_blocks(), std::max(blocks, 1));
}

PageLayout PageLayout::of(const Plan& plan, const BackendConfig& config) {
  const std::vector<HeadShape> shapes = plan.caches();
  const size_t element_bytes = config.fp8_cache ? 1 : size_of(config.dtype);
  PageLayout page{group_caches(plan, config.max_context), std::vector<Layer>(shapes.size())};
  if (config.state_pages > 0) page.state_blocks = ceil_div(plan.state_blocks(), config.state_pages);
  page.cache_bytes = page.state_blocks * state_block_bytes(size_of(config.dtype));

  // Nothing writes a head's padding, which must stay zero whichever group takes the page next. So
  // groups overlap only where their heads are padded alike, and states overlap only heads without
  // padding
  std::map<int, std::vector<int>> caches_by_padding;
  for (int cache = 0; cache < std::ssize(shapes); ++cache) {
    caches_by_padding[is_padded(shapes[cache]) ? shapes[cache].head_size : 0].push_back(cache);
  }
  size_t most_elements = 0;
  for (const auto& [size, caches] : caches_by_padding) {
    std::vector<size_t> ends(page.groups.count(), size == 0 ? 0 : page.cache_bytes);
    for (const int cache : caches) {
      const CacheLayout layout = layout_of(shapes[cache], config);
      const size_t elements = size_t{kChunkElements} * layout.page_chunks();
      size_t& end = ends[page.groups.group_of[cache]];
      page.layers[cache] = {end, layout};
      end += elements * element_bytes;
      most_elements = std::max(most_elements, elements);
    }
    page.cache_bytes = std::max(page.cache_bytes, std::ranges::max(ends));
  }

  page.bytes = page.cache_bytes + (config.fp8_cache ? 2 * most_elements : 0);
  for (Layer& layer : page.layers) layer.layout.page_pitch = page.bytes / element_bytes;
  return page;
}

}  // namespace warpfuse::cuda
