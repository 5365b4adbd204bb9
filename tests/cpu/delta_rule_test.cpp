// The kernels of the gated delta rule, of output gates and of the cap on logits.
#include <cmath>

#include "cpu/kernel_test.h"

namespace warpfuse::cpu {
namespace {

using testing::FloatNear;
using testing::Pointwise;

constexpr int kRows = 7;

// The results of all rows, which come in calls of `step`, and then S.
std::vector<float> through_delta_rule(const Kernels& kernels, int key_size, int value_size,
                                      int step) {
  std::vector<float> state = normal_values(key_size * round_up(value_size, kPanelRows));
  const std::vector<float> values = normal_values(kRows * 3 * kMaxDeltaHeadSize);
  auto next = values.begin();
  std::vector<DeltaRow> rows(kRows);
  for (DeltaRow& row : rows) {
    const auto unit = [&] { return *next++ / std::sqrt(static_cast<float>(key_size)); };
    std::generate_n(row.query, key_size, unit);
    std::generate_n(row.key, key_size, unit);
    std::generate_n(row.value, value_size, [&] { return *next++; });
    row.decay = std::exp(-std::abs(row.value[0]));
    row.beta = 1 - row.decay / 2;
  }
  const Panels<float> matrix{state.data(), key_size};
  for (int first = 0; first < kRows; first += step) {
    kernels.apply_delta_rule(matrix, value_size,
                             std::span(rows).subspan(first, std::min(step, kRows - first)));
  }
  std::vector<float> results;
  for (const DeltaRow& row : rows) results.insert(results.end(), row.value, row.value + value_size);
  for (int index = 0; index < value_size * key_size; ++index)
    results.push_back(*matrix.address(index / key_size, index % key_size));
  return results;
}

using RowKernels = KernelTest;

TEST_P(RowKernels, TheDeltaRuleAgreesWithTheReferenceAndHasTheSameBitsInAnyCalls) {
  for (const auto& [keys, values] : {std::pair{128, 128}, {24, 40}, {8, 8}}) {
    const std::vector<float> whole = through_delta_rule(kernels(), keys, values, kRows);
    EXPECT_THAT(whole, Pointwise(FloatNear(3e-6F),
                                 through_delta_rule(kReferenceKernels, keys, values, kRows)));
    for (const int step : {1, 3})
      EXPECT_EQ(through_delta_rule(kernels(), keys, values, step), whole) << keys << " by " << step;
  }
}

TEST_P(RowKernels, GatesAndTheCapAgreeWithTheReferenceAtAnyMagnitude) {
  std::vector<float> x = normal_values(37);
  x.insert(x.end(), {40, -40, 200, -200, 1e30F, -1e30F, INFINITY, -INFINITY, NAN});
  const auto size = static_cast<int>(x.size());
  const auto results = [&](const Kernels& each) {
    std::vector<float> y = normal_values(size);
    y.insert(y.end(), x.begin(), x.end());
    each.gate_row(x.data(), y.data(), size);
    each.cap_row(30, y.data() + size, size);
    return y;
  };
  EXPECT_THAT(results(kernels()),
              Pointwise(testing::NanSensitiveFloatNear(4e-6F), results(kReferenceKernels)));
}

INSTANTIATE_TEST_SUITE_P(, RowKernels, KernelTest::names(), KernelTest::label);

}  // namespace
}  // namespace warpfuse::cpu
