// The pool of pages, each of which holds one cache group's keys and values, or part of a state.
#pragma once

#include <cstddef>
#include <vector>

#include "core/arena.h"
#include "cpu/kv_pool.h"
#include "model/backend.h"

namespace warpfuse::cpu {

// As Device::state_pages().
int state_pages(const Plan& plan, const BackendConfig& config);

class PagePool {
 public:
  PagePool(const Plan& plan, const BackendConfig& config, Arena& arena);

  size_t page_bytes() const { return page_bytes_; }
  const KvPool& cache(int index) const { return caches_[index]; }

  // One block of a recurrent state.
  float* block(StatePages pages, int index) const {
    std::byte* page = data_ + pages[index / blocks_per_page_] * page_bytes_;
    return reinterpret_cast<float*>(page + index % blocks_per_page_ * block_bytes_);
  }

 private:
  std::vector<KvPool> caches_;
  size_t block_bytes_;
  int blocks_per_page_;
  size_t page_bytes_;
  std::byte* data_;
};

}  // namespace warpfuse::cpu
