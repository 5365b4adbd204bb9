// Where keys and values lie.
#pragma once

#include <cstddef>

#include "core/arena.h"
#include "cpu/packed_matrix.h"
#include "model/backend.h"

namespace warpfuse::cpu {

// A view of [page, layer, KV head, {keys, values}]. Pages come first so that unused ones stay
// untouched. Keys and values are the packed matrices of attention's two products.
class KvPool {
 public:
  struct Head {
    int layer = 0;
    int kv_head = 0;
  };

  // One token of one head, as [head_size] each.
  struct Entry {
    const float* key;
    const float* value;
    int page = 0;
    int token = 0;  // within the page
    Head head;
  };

  KvPool(const Dimensions& dimensions, const BackendConfig& config, Arena& arena)
      : precision_(config.precision),
        fp8_(config.fp8_cache),
        head_size_(dimensions.head_size),
        key_bytes_(element_bytes() * kPageTokens * head_size_),
        head_bytes_(key_bytes_ + element_bytes() * kPageTokens * round_up(head_size_, kPanelRows)),
        layer_bytes_(head_bytes_ * dimensions.kv_heads),
        page_bytes_(layer_bytes_ * dimensions.layers),
        data_(arena.allocate<std::byte>(page_bytes_ * config.pages)) {}

  // What an entry is rounded to first, and unless the elements are E4m3 their type too.
  DType precision() const { return precision_; }
  int head_size() const { return head_size_; }
  size_t page_bytes() const { return page_bytes_; }

  // Calls visit.operator()<Element>() with the type that keys() and values() must be given.
  template <class Visitor>
  void with_elements(const Visitor& visit) const {
    if (fp8_) return visit.template operator()<E4m3>();
    with_element_type(precision_, visit);
  }

  // [kPageTokens, head_size]
  template <class Element>
  Panels<Element> keys(int page, Head head) const {
    return {reinterpret_cast<Element*>(start_of(page, head)), head_size_};
  }

  // [head_size, kPageTokens]
  template <class Element>
  Panels<Element> values(int page, Head head) const {
    return {reinterpret_cast<Element*>(start_of(page, head) + key_bytes_), kPageTokens};
  }

 private:
  size_t element_bytes() const { return fp8_ ? sizeof(E4m3) : size_of(precision_); }

  std::byte* start_of(int page, Head head) const {
    return data_ + page * page_bytes_ + head.layer * layer_bytes_ + head.kv_head * head_bytes_;
  }

  DType precision_;
  bool fp8_;
  int head_size_;
  size_t key_bytes_, head_bytes_, layer_bytes_, page_bytes_;
  std::byte* data_;
};

}  // namespace warpfuse::cpu
