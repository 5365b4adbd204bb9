// Where each layer's cache, or a part of a recurrent state, lies in a page of the pool.
#pragma once

#include <vector>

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

}  // namespace warpfuse::cuda
