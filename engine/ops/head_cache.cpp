#include "ops/head_cache.h"

#include <algorithm>
#include <numeric>

namespace warpfuse::ops {
namespace {

constexpr size_t kHeadCacheBytes = size_t{2} << 20;

int pages_of(const Heads& heads) { return std::max(ceil_div(heads.tokens(), kPageTokens), 1); }

cpu::KvPool pool_like(const Heads& like, int heads) {
  return {{heads, heads, like.size()}, {.dtype = like.dtype}};
}

size_t pool_bytes(const Heads& like, int heads) {
  return pool_like(like, heads).end_in_page() * pages_of(like);
}

}  // namespace

HeadCache::HeadCache(const Cpu& cpu, const Heads& like, int group, int pairs)
    : cpu_(cpu),
      group_(group),
      groups_(like.count() / group),
      capacity_(std::min(
          static_cast<int>(ceil_div(kHeadCacheBytes, pool_bytes(like, group * pairs))), groups_)),
      bytes_(pool_bytes(like, capacity_ * group * pairs)),
      memory_(bytes_),
      pool_(pool_like(like, capacity_ * group * pairs)),
      pages_(pages_of(like)) {
  pool_.attach(memory_.data(), pool_.end_in_page());
  std::fill_n(memory_.data(), bytes_, std::byte{0});
  std::iota(pages_.begin(), pages_.end(), 0);
}

void HeadCache::fill(int pair, const Heads& keys, const Heads& values) const {
  const int pages = pages_of(keys);
  cpu_.pool.parallel_for((part_.end - part_.begin) * group_ * pages, [&](int task) {
    const int head = part_.begin * group_ + task / pages;
    const int page = task % pages;
    const int first = page * kPageTokens;
    float key[kMaxHeadDim];
    float value[kMaxHeadDim];
    for (int token = 0; token < std::min(kPageTokens, keys.tokens() - first); ++token) {
      cpu_.read(keys, head, first + token, key);
      cpu_.read(values, head, first + token, value);
      cpu_.kernels.append(pool_, {key, value, page, token, place_of(pair, head)});
    }
  });
}

}  // namespace warpfuse::ops
