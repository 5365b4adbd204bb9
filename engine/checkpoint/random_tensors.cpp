#include "checkpoint/random_tensors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <span>
#include <stdexcept>

#include "checkpoint/quantized/words.h"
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

// All codes are equally likely, and the one scale gives them about kDeviation.
class RandomMxfp4 final : public StoredCodes {
 public:
  RandomMxfp4(int rows, int columns, uint64_t seed)
      : StoredCodes({rows, columns, {QuantType::kMxfp4, kSmallestGroup}}), seed_(seed) {}

  void read(int first_row, int count, CodedRows to) const override {
    const int64_t columns = header().columns;
    std::vector<uint64_t> row_bits(ceil_div<int64_t>(columns, 16));
    uint64_t counter = (seed_ << 32) + first_row * row_bits.size();
    for (int row = 0; row < count; ++row) {
      for (uint64_t& bits : row_bits) bits = mix_bits(counter++);
      unpack_rows(reinterpret_cast<const uint8_t*>(row_bits.data()), /*bits=*/4, /*rows=*/1,
                  header().columns, to.codes + row * columns);
    }
    std::fill_n(to.scales, int64_t{count} * header().format.groups(header().columns),
                GroupScale::of(0x1p-7F, 0));
  }

 private:
  uint64_t seed_;
};

}  // namespace

RandomTensors::RandomTensors(DType dtype, bool mxfp4_stacks)
    : weights_(dtype, kWeightPoolSize, 0),
      gains_(dtype, kGainPoolSize, 1),
      mxfp4_stacks_(mxfp4_stacks) {}

std::vector<Matrix> RandomTensors::matrices(const MatrixStack& stack) {
  if (!mxfp4_stacks_) return TensorSource::matrices(stack);
  std::vector<Matrix> each(stack.count);
  for (Matrix& one : each) {
    one = Matrix(std::make_shared<RandomMxfp4>(stack.outputs, stack.inputs, next_seed_++));
  }
  return each;
}

RandomTensors::Pool::Pool(DType dtype, int64_t size, float mean)
    : dtype_(dtype), bytes_(size * size_of(dtype)) {
  if (dtype == DType::kF32) {
    fill<float>(bytes_, mean, [](float value) { return value; });
  } else {
    fill(bytes_, mean, dtype == DType::kF16 ? float_to_f16 : float_to_bf16);
  }
}

TensorView RandomTensors::Pool::take(int64_t rows, int64_t columns) {
  const int64_t last_offset =
      std::ssize(bytes_) / size_of(dtype_) - ((rows - 1) * kRowStride + columns);
  if (last_offset < 0) {
    fail<std::invalid_argument>("a random tensor of ", rows, " by ", columns,
                                " does not fit its pool");
  }
  // Each round through the pool starts one element later, so no two tensors start together.
  if (next_offset_ > last_offset) next_offset_ = ++rounds_;
  const int64_t offset = std::min(next_offset_, last_offset);
  next_offset_ += kTensorSpacing;
  return {.dtype = dtype_,
          .data = &bytes_[offset * size_of(dtype_)],
          .rows = rows,
          .columns = columns,
          .row_stride = kRowStride};
}

}  // namespace warpfuse
