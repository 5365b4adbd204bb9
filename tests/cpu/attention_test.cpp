// The cache's append and attention, in any tile and beside anything.
#include <cmath>
#include <cstring>

#include "core/host_memory.h"
#include "cpu/kernel_test.h"

namespace warpfuse::cpu {
namespace {

constexpr int kTokens = 300;
constexpr int32_t kPages[] = {2, 0, 3};

// One head's cache, in which only `written` holds numbers.
class Cache {
 public:
  Cache(const Kernels& kernels, DType dtype, int size, Range written)
      : kernels_(kernels),
        size_(size),
        memory_(size_t{1} << 20),
        arena_(memory_.data(), memory_.size()),
        pool_({.kv_heads = 1, .head_size = size, .layers = 1}, {.precision = dtype, .pages = 4},
              arena_) {
    std::memset(memory_.data(), 0xff, memory_.size());
    const std::vector<float> values = normal_values(2 * kTokens * size);
    for (int position = written.begin; position < written.end; ++position) {
      const float* key = &values[2 * position * size];
      kernels.append(pool_,
                     {key, key + size, kPages[position / kPageTokens], position % kPageTokens});
    }
  }

  // A query's head depends only on where its positions end.
  std::vector<std::vector<float>> attend(const std::vector<Range>& seen) const {
    const std::vector<float> heads = normal_values(kTokens + size_);
    std::vector<WeightedSum> sums(seen.size());
    std::vector<Query> queries;
    for (const Range& positions : seen) {
      queries.push_back({&heads[positions.end], positions, &sums[queries.size()]});
    }
    kernels_.attend({.each = queries, .scale = 0.3F, .pool = &pool_, .pages = kPages});
    std::vector<std::vector<float>> results;
    for (const WeightedSum& sum : sums) {
      for (float& value : results.emplace_back(sum.sums, sum.sums + size_)) value /= sum.total;
    }
    return results;
  }

 private:
  const Kernels& kernels_;
  int size_;
  HostMemory memory_;
  Arena arena_;
  KvPool pool_;
};

using CachedAttention = KernelTest;

TEST_P(CachedAttention, GivesEachQueryWhatItGetsAloneAmongNaNs) {
  const std::pair<DType, int> caches[] = {
      {DType::kF16, 64}, {DType::kBF16, 18}, {DType::kF32, 128}};
  for (const auto& [dtype, size] : caches) {
    const Cache whole(kernels(), dtype, size, {0, kTokens});
    for (const auto& [first, count, window] :
         {std::tuple{0, 12, 0}, {122, 12, 0}, {250, 7, 3}, {260, 3, 135}, {288, 12, 40}}) {
      std::vector<Range> seen;
      for (int row = first; row < first + count; ++row) {
        seen.push_back({first_visible(row, window), row + 1});
      }
      const auto together = whole.attend(seen);
      for (int row = 0; row < count; ++row) {
        const auto alone = Cache(kernels(), dtype, size, seen[row]).attend({seen[row]})[0];
        const auto exact = Cache(kReferenceKernels, dtype, size, seen[row]).attend({seen[row]})[0];
        ASSERT_EQ(together[row], alone) << "position " << first + row << " of size " << size;
        ASSERT_THAT(alone, testing::Pointwise(testing::FloatNear(1e-5F), exact));
      }
    }
  }
}

TEST_P(CachedAttention, KeepsALaterRowsNaNFromEarlierRows) {
  const Cache cache(kernels(), DType::kF16, 64, {0, 10});
  const auto results = cache.attend({{0, 9}, {0, 10}, {0, 11}});
  EXPECT_EQ(results[0], cache.attend({{0, 9}})[0]);
  EXPECT_EQ(results[1], cache.attend({{0, 10}})[0]);
  EXPECT_THAT(results[2], testing::Each(testing::IsNan()));
}

TEST_P(CachedAttention, NormsAgreeWithTheReference) {
  for (const int size : {1, 18, 64, 603}) {
    const std::vector<float> x = normal_values(size, 3);
    const std::vector<float> gain = normal_values(size + 1);
    const TensorView view{DType::kF32, reinterpret_cast<const std::byte*>(gain.data()), 1, size,
                          size};
    for (const Norm& norm :
         {Norm{NormKind::kRms, 1e-5F, view}, {NormKind::kLayer, 1e-5F, view, view}}) {
      std::vector<float> fast = x;
      std::vector<float> exact(size);
      kernels().normalize(norm, fast.data(), fast.data(), size);
      kReferenceKernels.normalize(norm, x.data(), exact.data(), size);
      EXPECT_THAT(fast, testing::Pointwise(testing::FloatNear(3e-6F), exact)) << size;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CachedAttention, KernelTest::names(), KernelTest::label);

}  // namespace
}  // namespace warpfuse::cpu
