// The cache's append and attention, in any tile and beside anything.
#include <cmath>
#include <cstring>
#include <map>

#include "core/host_memory.h"
#include "cpu/kernel_test.h"

namespace warpfuse::cpu {
namespace {

using testing::ElementsAre;

constexpr int kTokens = 300;
constexpr int32_t kPages[] = {2, 0, 3};

BackendConfig cache_of(DType dtype, bool fp8 = false) {
  return {.dtype = dtype, .pages = 4, .fp8_cache = fp8};
}

// [kTokens, 2, size], drawn once, since a test makes hundreds of caches.
const std::vector<float>& keys_and_values(int size) {
  static std::map<int, std::vector<float>> by_size;
  std::vector<float>& values = by_size[size];
  if (values.empty()) values = normal_values(2 * kTokens * size);
  return values;
}

// One head's cache, in which only `written` holds numbers.
class Cache {
 public:
  Cache(const Kernels& kernels, const BackendConfig& config, int size, Range written)
      : kernels_(kernels),
        size_(size),
        memory_(config.pages * KvPool({1, 1, size}, config).end_in_page()),
        pool_({1, 1, size}, config) {
    pool_.attach(memory_.data(), pool_.end_in_page());
    std::memset(memory_.data(), 0xff, memory_.size());
    const std::vector<float>& values = keys_and_values(size);
    for (int position = written.begin; position < written.end; ++position) {
      const float* key = &values[2 * position * size];
      append(position, key, key + size);
    }
  }

  void append(int position, const float* key, const float* value) const {
    kernels_.append(pool_, {key, value, kPages[position / kPageTokens], position % kPageTokens});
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
  KvPool pool_;
};

using CachedAttention = KernelTest;

TEST_P(CachedAttention, GivesEachQueryWhatItGetsAloneAmongNaNs) {
  const std::pair<BackendConfig, int> caches[] = {{cache_of(DType::kF16), 64},
                                                  {cache_of(DType::kBF16), 18},
                                                  {cache_of(DType::kF32), 128},
                                                  {cache_of(DType::kBF16, /*fp8=*/true), 42},
                                                  {cache_of(DType::kF16), 266}};
  for (const auto& [config, size] : caches) {
    const Cache whole(kernels(), config, size, {0, kTokens});
    for (const auto& [first, count, window] :
         {std::tuple{0, 12, 0}, {122, 12, 0}, {250, 7, 3}, {260, 3, 135}, {288, 12, 40}}) {
      std::vector<Range> seen;
      for (int row = first; row < first + count; ++row) {
        seen.push_back({first_visible(row, window), row + 1});
      }
      const auto together = whole.attend(seen);
      for (int row = 0; row < count; ++row) {
        const auto alone = Cache(kernels(), config, size, seen[row]).attend({seen[row]})[0];
        const auto exact = Cache(kReferenceKernels, config, size, seen[row]).attend({seen[row]})[0];
        ASSERT_EQ(together[row], alone) << "position " << first + row << " of size " << size;
        ASSERT_THAT(alone, testing::Pointwise(testing::FloatNear(1e-5F), exact));
      }
    }
  }
}

TEST_P(CachedAttention, KeepsALaterRowsNaNFromEarlierRows) {
  const Cache cache(kernels(), cache_of(DType::kF16), 64, {0, 10});
  const auto results = cache.attend({{0, 9}, {0, 10}, {0, 11}});
  EXPECT_EQ(results[0], cache.attend({{0, 9}})[0]);
  EXPECT_EQ(results[1], cache.attend({{0, 10}})[0]);
  EXPECT_THAT(results[2], testing::Each(testing::IsNan()));
}

// What attention reads of a value that went into an FP8 cache.
std::vector<float> through_fp8(const Kernels& kernels, DType dtype, std::vector<float> value) {
  const Cache cache(kernels, cache_of(dtype, /*fp8=*/true), std::ssize(value), {});
  cache.append(0, std::vector<float>(value.size()).data(), value.data());
  return cache.attend({{0, 1}})[0];
}

TEST_P(CachedAttention, RoundsToTheNearestFp8WithTiesToEven) {
  for (const Kernels* each : {&kernels(), &kReferenceKernels}) {
    for (int code = 0; code < 0xfe; ++code) {
      if (code == 0x7e || code == 0x7f) continue;  // no finite code follows
      const float inner = e4m3_to_float(code);
      const float outer = e4m3_to_float(code + 1);
      const float tie = (inner + outer) / 2;
      const std::vector values{inner, std::nextafter(tie, inner), tie, std::nextafter(tie, outer),
                               outer};
      ASSERT_THAT(through_fp8(*each, DType::kF32, values),
                  ElementsAre(inner, inner, code % 2 == 0 ? inner : outer, outer, outer))
          << each->name;
    }
  }
}

TEST_P(CachedAttention, RoundsToItsPrecisionBeforeFp8) {
  // Both lie above the tie between 1 and 1.125, until a type is too coarse to say so.
  const std::vector values{1.0625F + 0x1p-9F, 1.0625F + 0x1p-12F};
  for (const Kernels* each : {&kernels(), &kReferenceKernels}) {
    EXPECT_THAT(through_fp8(*each, DType::kF32, values), ElementsAre(1.125F, 1.125F));
    EXPECT_THAT(through_fp8(*each, DType::kF16, values), ElementsAre(1.125F, 1));
    EXPECT_THAT(through_fp8(*each, DType::kBF16, values), ElementsAre(1, 1));
  }
}

TEST_P(CachedAttention, SaturatesInFp8AndKeepsNaNs) {
  for (const Kernels* each : {&kernels(), &kReferenceKernels}) {
    EXPECT_THAT(through_fp8(*each, DType::kF16, {465, -1e6F, INFINITY, NAN, -NAN}),
                ElementsAre(448, -448, 448, testing::IsNan(), testing::IsNan()));
  }
}

TEST_P(CachedAttention, NormsAgreeWithTheReference) {
  for (const int size : {1, 18, 64, 603}) {
    const std::vector<float> x = normal_values(size, 3);
    const std::vector<float> gain = normal_values(size + 1);
    const TensorView view{DType::kF32, reinterpret_cast<const std::byte*>(gain.data()), 1, size,
                          size};
    for (const Norm& norm : {Norm{NormKind::kRms, 1e-5F, view},
                             {NormKind::kGain, 0, view},
                             {NormKind::kLayer, 1e-5F, view, view}}) {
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
