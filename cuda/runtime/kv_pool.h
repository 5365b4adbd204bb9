// The KV cache's memory: where each layer lies in a page, and the pages themselves.
#pragma once

#include <vector>

#include "cuda/common/handles.h"
#include "cuda/common/layout.h"
#include "model/backend.h"
#include "model/cache_groups.h"

namespace warpfuse::cuda {

// A page holds one group's layers, one after another, so that the pool can grow at one end.
struct PageLayout {
  struct Layer {
    size_t offset;  // in bytes
    CacheLayout layout;
  };

  CacheGroups groups;
  std::vector<Layer> layers;  // by cache
  int state_blocks = 0;       // from the start of a page that holds part of a recurrent state
  size_t cache_bytes = 0;     // after which a cache in FP8 has room to dequantise one layer
  size_t bytes = 0;

  static PageLayout of(const Plan& plan, const BackendConfig& config);

  // As Device::state_pages().
  static int state_pages(const Plan& plan, const BackendConfig& config);
};

// One range of addresses, of which the first pages have memory. They start as zeros.
class KvPool {
 public:
  KvPool(size_t page_bytes, const BackendConfig& config, cudaStream_t stream);
  KvPool(const KvPool&) = delete;
  KvPool& operator=(const KvPool&) = delete;
  ~KvPool();

  std::byte* data() const { return data_; }

  // As Backend::grow().
  int grow(int pages);

 private:
  bool map_up_to(size_t bytes);

  const size_t page_bytes_;
  const int limit_;  // in pages
  const cudaStream_t stream_;
  DeviceMemory whole_;  // of a pool that is committed at load; any other is mapped piece by piece
  std::byte* data_ = nullptr;
  CUmemAllocationProp memory_kind_{};
  size_t granularity_ = 1;
  size_t reserved_ = 0;
  size_t mapped_ = 0;
};

}  // namespace warpfuse::cuda
