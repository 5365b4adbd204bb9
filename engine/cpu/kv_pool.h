// Where keys and values lie.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "core/arena.h"
#include "cpu/packed_matrix.h"
#include "model/backend.h"

namespace warpfuse::cpu {

// One layer's view of [page, layer of a group, KV head, {keys, values}]. Pages come first so that
// unused ones stay untouched. Keys and values are the packed matrices of attention's two products.
class KvPool {
 public:
  // One token of one head, as [head_size] each. Either may be null, and is then left as it is.
  struct Entry {
    const float* key;
    const float* value;
    int page = 0;
    int token = 0;  // within the page
    int head = 0;
  };

  // A view for each layer. Without `group_of`, the layers are all in one cache group.
  static std::vector<KvPool> place(std::span<const HeadShape> layers, const BackendConfig& config,
                                   Arena& arena, std::span<const int> group_of = {}) {
    std::vector<KvPool> pools;
    std::vector<size_t> group_bytes(layers.size());
    size_t page_bytes = 0;
    for (const HeadShape& shape : layers) {
      const int group = group_of.empty() ? 0 : group_of[pools.size()];
      pools.push_back(KvPool(shape.head_size, config, group, group_bytes[group]));
      group_bytes[group] += pools.back().head_bytes_ * shape.kv_heads;
      page_bytes = std::max(page_bytes, group_bytes[group]);
    }
    auto* data = arena.allocate<std::byte>(page_bytes * config.pages);
    for (KvPool& pool : pools) pool.data_ = data, pool.page_bytes_ = page_bytes;
    return pools;
  }

  // What an entry is rounded to first, and unless the elements are E4m3 their type too.
  DType dtype() const { return dtype_; }
  int head_size() const { return head_size_; }
  int group() const { return group_; }
  size_t page_bytes() const { return page_bytes_; }

  // Calls visit.operator()<Element>() with the type that keys() and values() must be given.
  template <class Visitor>
  void with_elements(const Visitor& visit) const {
    if (fp8_) return visit.template operator()<E4m3>();
    with_element_type(dtype_, visit);
  }

  // [kPageTokens, head_size]
  template <class Element>
  Panels<Element> keys(int page, int head) const {
    return {reinterpret_cast<Element*>(start_of(page, head)), head_size_};
  }

  // [head_size, kPageTokens]
  template <class Element>
  Panels<Element> values(int page, int head) const {
    return {reinterpret_cast<Element*>(start_of(page, head) + key_bytes_), kPageTokens};
  }

 private:
  KvPool(int head_size, const BackendConfig& config, int group, size_t layer_offset)
      : dtype_(config.dtype),
        fp8_(config.fp8_cache),
        head_size_(head_size),
        group_(group),
        key_bytes_(element_bytes() * kPageTokens * head_size),
        head_bytes_(key_bytes_ + element_bytes() * kPageTokens * round_up(head_size, kPanelRows)),
        layer_offset_(layer_offset) {}

  size_t element_bytes() const { return fp8_ ? sizeof(E4m3) : size_of(dtype_); }

  std::byte* start_of(int page, int head) const {
    return data_ + page * page_bytes_ + layer_offset_ + head * head_bytes_;
  }

  DType dtype_;
  bool fp8_;
  int head_size_, group_;
  size_t key_bytes_, head_bytes_, layer_offset_;
  size_t page_bytes_ = 0;
  std::byte* data_ = nullptr;
};

}  // namespace warpfuse::cpu
