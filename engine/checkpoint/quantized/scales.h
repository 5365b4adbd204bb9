// A quantised module's scales, in any of the types and orders that libraries store them in.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint/quantized/stored_module.h"

namespace warpfuse {

class Scales {
 public:
  explicit Scales(const StoredModule& module);

  // Throws ModelError for one that is not finite.
  float at(int block, int group) const;

 private:
  std::string description_;
  std::optional<DType> type_;  // unset for E8M0, which is a bare exponent
  const uint8_t* data_;
  int64_t block_stride_;  // in elements
  int64_t group_stride_;
};

}  // namespace warpfuse
