#include "cuda/runtime/kv_pool.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "cuda/recurrence/state.h"

namespace warpfuse::cuda {
namespace {

// A step waits for the pool to grow, so that should be both rare and brief.
constexpr size_t kLeastGrowth = size_t{32} << 20;
constexpr size_t kMostGrowth = size_t{1} << 30;

void check_driver(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  fail<DeviceError>("the driver could not give the KV cache memory on demand (error ",
                    static_cast<int>(status), "). Set kv_cache_tokens");
}

CUdeviceptr address_of(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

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

KvPool::KvPool(size_t page_bytes, const BackendConfig& config, cudaStream_t stream)
    : page_bytes_(page_bytes), limit_(config.pages), stream_(stream) {
  if (config.committed_pages > 0) {
    mapped_ = page_bytes * limit_;
    whole_ = allocate_device(mapped_);
    data_ = static_cast<std::byte*>(whole_.get());
    check(cudaMemsetAsync(data_, 0, mapped_, stream), "clearing GPU memory");
    return;
  }
  memory_kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  memory_kind_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  check(cudaGetDevice(&memory_kind_.location.id), "reserving GPU memory");
  check_driver(WARPFUSE_DRIVER(cuMemGetAllocationGranularity)(&granularity_, &memory_kind_,
                                                              CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  reserved_ = round_up(page_bytes * limit_, granularity_);
  CUdeviceptr address = 0;
  check_driver(WARPFUSE_DRIVER(cuMemAddressReserve)(&address, reserved_, 0, 0, 0));
  data_ = reinterpret_cast<std::byte*>(address);
}

KvPool::~KvPool() {
  if (whole_) return;
  cudaStreamSynchronize(stream_);
  if (mapped_ > 0) WARPFUSE_DRIVER(cuMemUnmap)(address_of(data_), mapped_);
  WARPFUSE_DRIVER(cuMemAddressFree)(address_of(data_), reserved_);
}

int KvPool::grow(int pages) {
  if (const size_t needed = page_bytes_ * std::min(pages, limit_); needed > mapped_) {
    const size_t ahead = mapped_ + std::clamp(mapped_ / 2, kLeastGrowth, kMostGrowth);
    if (!map_up_to(std::max(needed, ahead))) map_up_to(needed);
  }
  return static_cast<int>(std::min<size_t>(mapped_ / page_bytes_, limit_));
}

// Returns false if the GPU has too little memory left.
bool KvPool::map_up_to(size_t bytes) {
  const size_t size = std::min(round_up(bytes, granularity_), reserved_) - mapped_;
  if (size > free_device_bytes()) return false;
  CUmemGenericAllocationHandle memory = 0;
  const CUresult created = WARPFUSE_DRIVER(cuMemCreate)(&memory, size, &memory_kind_, 0);
  if (created == CUDA_ERROR_OUT_OF_MEMORY) return false;
  check_driver(created);

  // The mapping keeps the memory, until it is undone
  std::byte* const start = data_ + mapped_;
  const CUresult status = WARPFUSE_DRIVER(cuMemMap)(address_of(start), size, 0, memory, 0);
  WARPFUSE_DRIVER(cuMemRelease)(memory);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) return false;
  check_driver(status);
  const CUmemAccessDesc access{memory_kind_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const CUresult opened = WARPFUSE_DRIVER(cuMemSetAccess)(address_of(start), size, &access, 1);
  if (opened != CUDA_SUCCESS) WARPFUSE_DRIVER(cuMemUnmap)(address_of(start), size);
  if (opened == CUDA_ERROR_OUT_OF_MEMORY) return false;  // for the GPU's page tables
  check_driver(opened);

  mapped_ += size;
  check(cudaMemsetAsync(start, 0, size, stream_), "clearing GPU memory");
  return true;
}

}  // namespace warpfuse::cuda
