// Where keys and values lie.
#pragma once

#include <cstddef>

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

  // Lies `offset` bytes into each page of a cache group.
  KvPool(const HeadShape& shape, const BackendConfig& config, int group = 0, size_t offset = 0)
      : dtype_(config.dtype),
        fp8_(config.fp8_cache),
        head_size_(shape.head_size),
        group_(group),
        key_bytes_(element_bytes() * kPageTokens * head_size_),
        head_bytes_(key_bytes_ + element_bytes() * kPageTokens * round_up(head_size_, kPanelRows)),
        offset_(offset),
        end_(offset + head_bytes_ * shape.kv_heads) {}

  size_t end_in_page() const { return end_; }
  void attach(std::byte* pages, size_t page_bytes) { data_ = pages, page_bytes_ = page_bytes; }

  // What an entry is rounded to first, and unless the elements are E4m3 their type too.
  DType dtype() const { return dtype_; }
  int head_size() const { return head_size_; }
  int group() const { return group_; }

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
  size_t element_bytes() const { return fp8_ ? sizeof(E4m3) : size_of(dtype_); }

  std::byte* start_of(int page, int head) const {
    return data_ + page * page_bytes_ + offset_ + head * head_bytes_;
  }

  DType dtype_;
  bool fp8_;
  int head_size_, group_;
  size_t key_bytes_, head_bytes_, offset_, end_;
  size_t page_bytes_ = 0;
  std::byte* data_ = nullptr;
};

}  // namespace warpfuse::cpu
