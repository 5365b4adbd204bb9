// Copies of some heads in the layout of the KV cache, which is what the attention kernels read.
#pragma once

#include <vector>

#include "ops/cpu.h"

namespace warpfuse::ops {

class HeadCache {
 public:
  // Holds `pairs` pairs of keys and values, each with the shape and the type of `like`. It has room
  // for a few MB of their heads at a time, and always for a whole number of groups.
  HeadCache(const Cpu& cpu, const Heads& like, int group, int pairs);

  // Calls visit(part) for each part: a range of as many groups as there is room for.
  template <class Visitor>
  void for_each_part(const Visitor& visit) {
    for (int first = 0; first < groups_; first += capacity_) {
      part_ = {first, std::min(first + capacity_, groups_)};
      visit(part_);
    }
  }

  // These two concern the part that is being visited.
  void fill(int pair, const Heads& keys, const Heads& values) const;
  int place_of(int pair, int head) const {
    return (pair * capacity_ - part_.begin) * group_ + head;
  }

  const cpu::KvPool& pool() const { return pool_; }
  const int32_t* pages() const { return pages_.data(); }

 private:
  const Cpu& cpu_;
  const int group_;  // heads that must be held together
  const int groups_;
  const int capacity_;  // in groups
  const size_t bytes_;
  const Buffer<std::byte> memory_;
  cpu::KvPool pool_;
  std::vector<int32_t> pages_;
  cpu::Range part_;
};

}  // namespace warpfuse::ops
