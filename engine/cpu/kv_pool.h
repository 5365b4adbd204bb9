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
      : keys_{config.precision, kPageTokens, dimensions.head_size},
        values_{config.precision, dimensions.head_size, kPageTokens},
        head_bytes_(keys_.bytes() + values_.bytes()),
        layer_bytes_(head_bytes_ * dimensions.kv_heads),
        page_bytes_(layer_bytes_ * dimensions.layers),
        data_(arena.allocate<std::byte>(page_bytes_ * config.pages)) {}

  DType dtype() const { return keys_.dtype; }
  int head_size() const { return keys_.columns; }
  size_t page_bytes() const { return page_bytes_; }

  // [kPageTokens, head_size]
  PackedMatrix keys(int page, Head head) const { return placed(keys_, offset(page, head)); }

  // [head_size, kPageTokens]
  PackedMatrix values(int page, Head head) const {
    return placed(values_, offset(page, head) + keys_.bytes());
  }

 private:
  size_t offset(int page, Head head) const {
    return page * page_bytes_ + head.layer * layer_bytes_ + head.kv_head * head_bytes_;
  }

  PackedMatrix placed(PackedMatrix shape, size_t offset) const {
    shape.data = data_ + offset;
    return shape;
  }

  PackedMatrix keys_, values_;  // shapes, with no data
  size_t head_bytes_, layer_bytes_, page_bytes_;
  std::byte* data_;
};

}  // namespace warpfuse::cpu
