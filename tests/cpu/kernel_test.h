// What the tests of single kernels share. Each runs on every instruction set of this processor.
#pragma once

#include <gmock/gmock.h>

#include <random>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace warpfuse::cpu {

inline std::vector<float> normal_values(size_t count, float mean = 0) {
  std::mt19937 random(count);
  std::normal_distribution<float> normal(mean);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

class KernelTest : public testing::TestWithParam<std::string> {
 public:
  static auto names() {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(name_of(*kernels));
    return testing::ValuesIn(names);
  }

  static std::string label(const testing::TestParamInfo<std::string>& info) { return info.param; }

 protected:
  static const Kernels& kernels() {
    const auto all = supported_kernels();
    return **std::ranges::find(all, GetParam(), [](const Kernels* each) { return name_of(*each); });
  }

 private:
  static std::string name_of(const Kernels& kernels) {
    std::string name = kernels.name;
    std::erase(name, '-');
    return name;
  }
};

}  // namespace warpfuse::cpu
