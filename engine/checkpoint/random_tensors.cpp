#include "checkpoint/random_tensors.h"

#include <cmath>
#include <cstring>
#include <numbers>
#include <span>
#include <stdexcept>

#include "core/error.h"
#include "core/math.h"

namespace warpfuse {
namespace {

constexpr int64_t kWeightPoolSize = int64_t{5} << 22;
constexpr int64_t kGainPoolSize = int64_t{1} << 21;
constexpr double kDeviation = 0.02;

// Two primes, so that neither rows nor tensors line up with each other.
constexpr int64_t kRowStride = 61;
constexpr int64_t kTensorSpacing = 4099;

// Box and Muller's transform of two uniform numbers.
double normal_value(uint64_t bits) {
  const double radius = std::sqrt(-2 * std::log(static_cast<double>((bits >> 32) + 1) * 0x1p-32));
  return radius * std::cos(2 * std::numbers::pi * static_cast<uint32_t>(bits) * 0x1p-32);
}

// Draws from a palette of normal values, which is far quicker than computing each one.
template <class Element>
void fill(std::span<std::byte> pool, float mean, Element (*convert)(float)) {
  std::vector<Element> palette(size_t{1} << 16);
  for (size_t index = 0; index < palette.size(); ++index) {
    palette[index] = convert(static_cast<float>(mean + kDeviation * normal_value(mix_bits(index))));
  }
  for (size_t offset = 0; offset < pool.size(); offset += sizeof(Element)) {
    std::memcpy(&pool[offset], &palette[mix_bits(~offset) >> 48], sizeof(Element));
  }
}

}  // namespace

RandomTensors::RandomTensors(DType dtype)
    : weights_(dtype, kWeightPoolSize, 0), gains_(dtype, kGainPoolSize, 1) {}

RandomTensors::Pool::Pool(DType dtype, int64_t size, float mean)
    : dtype_(dtype), bytes_(size * size_of(dtype)) {
  if (dtype == DType::kF32) {
    fill<float>(bytes_, mean, [](float value) { return value; });
  } else {
    fill(bytes_, mean, dtype == DType::kF16 ? float_to_f16 : float_to_bf16);
  }
}

TensorView RandomTensors::Pool::take(int64_t rows, int64_t columns) {
  const int64_t offset = next_offset_;
  next_offset_ += kTensorSpacing;
  if ((offset + (rows - 1) * kRowStride + columns) * size_of(dtype_) > bytes_.size()) {
    fail<std::invalid_argument>("a random tensor of ", rows, " by ", columns,
                                " does not fit its pool");
  }
  return {.dtype = dtype_,
          .data = &bytes_[offset * size_of(dtype_)],
          .rows = rows,
          .columns = columns,
          .row_stride = kRowStride};
}

}  // namespace warpfuse
