// A block is 32 or 256 consecutive weights of a row. Its d, m and dmin are FP16.
#include "checkpoint/gguf/blocks.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "checkpoint/gguf/value.h"
#include "core/join.h"

namespace warpfuse::gguf {
namespace {

// Tells the compiler that a block and its codes do not overlap, so that it vectorises the loops.
using From = const uint8_t* __restrict;
using To = uint8_t* __restrict;

template <class Word>
Word word_at(From bytes) {
  Word word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

bool is_finite_half(From half) { return (half[1] & 0x7c) != 0x7c; }

// Each of these writes one group's scale, and says whether it is finite.
bool put_scale(GroupScale* scale, From d, int zero, int factor = 1) {
  *scale = GroupScale::of(f16_to_float(word_at<uint16_t>(d)) * static_cast<float>(factor), zero);
  return is_finite_half(d);
}

bool put_halves(GroupScale* scale, From d_and_min, uint16_t flipped_sign = 0) {
  *scale = GroupScale::of_halves(word_at<uint16_t>(d_and_min),
                                 word_at<uint16_t>(d_and_min + 2) ^ flipped_sign);
  return is_finite_half(d_and_min) && is_finite_half(d_and_min + 2);
}

// The lowest `kBits` of each of `kBytes` bytes give a run of codes, the next bits the next run, and
// so on. With a `kShift` they join the codes that are there, as their upper bits.
template <int kBits, int kBytes, int kShift = 0>
void spread(From bytes, To codes) {
#pragma GCC unroll 8
  for (int run = 0; run < 8 / kBits; ++run, codes += kBytes) {
    for (int i = 0; i < kBytes; ++i) {
      const auto bits = static_cast<uint8_t>(bytes[i] >> run * kBits & ((1 << kBits) - 1));
      codes[i] = kShift == 0 ? bits : codes[i] | bits << kShift;
    }
  }
}

// Five bits: u32 h, q[16].
void spread_fives(From bytes, To codes) {
  spread<4, 16>(bytes + 4, codes);
  for (int byte = 0; byte < 4; ++byte) {
    // Gives each bit a byte of its own, and then moves it to that byte's fifth bit.
    const uint64_t apart = bytes[byte] * 0x0101010101010101ULL & 0x8040201008040201ULL;
    const uint64_t fifths = (apart + 0x7f7f7f7f7f7f7f7fULL) >> 3 & 0x1010101010101010ULL;
    const uint64_t joined = word_at<uint64_t>(codes + 8 * byte) | fifths;
    std::memcpy(codes + 8 * byte, &joined, sizeof joined);
  }
}

// The uneven levels of the IQ4 types, as 8-bit codes: q[16].
void spread_levels(From bytes, To codes) {
  constexpr std::array<int8_t, 16> kLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                              1,    13,   25,  38,  53,  69,  89,  113};
  spread<4, 16>(bytes, codes);
  for (int i = 0; i < 32; ++i) codes[i] = kMiddleCode + kLevels[codes[i]];
}

// Eight scales and eight minima of six bits, in 12 bytes.
void spread_sixes(From bytes, To subscales) {
  for (int i = 0; i < 4; ++i) {
    subscales[2 * i] = bytes[i] & 63;
    subscales[2 * i + 1] = bytes[i + 4] & 63;
    subscales[2 * i + 8] = (bytes[i + 8] & 15) | bytes[i] >> 6 << 4;
    subscales[2 * i + 9] = bytes[i + 8] >> 4 | bytes[i + 4] >> 6 << 4;
  }
}

// d, q[16]
bool unpack_q4_0(From block, CodedRows to) {
  spread<4, 16>(block + 2, to.codes);
  return put_scale(to.scales, block, 8 * traits_of(QuantType::kInt4).zero_steps);
}

// d, m, q[16]. It adds m, where Q4_K subtracts dmin.
bool unpack_q4_1(From block, CodedRows to) {
  spread<4, 16>(block + 4, to.codes);
  std::fill_n(to.subscales, 2, 1);
  return put_halves(to.scales, block, 0x8000);
}

// d, h[4], q[16]
bool unpack_q5_0(From block, CodedRows to) {
  spread_fives(block + 2, to.codes);
  return put_scale(to.scales, block, 16);
}

// d, m, h[4], q[16]
bool unpack_q5_1(From block, CodedRows to) {
  spread_fives(block + 4, to.codes);
  std::fill_n(to.subscales, 2, 1);
  return put_halves(to.scales, block, 0x8000);
}

// d, signed q[32]
bool unpack_q8_0(From block, CodedRows to) {
  To codes = to.codes;
  for (int i = 0; i < 32; ++i) codes[i] = block[2 + i] ^ kMiddleCode;
  return put_scale(to.scales, block, kMiddleCode);
}

// s[16] with a scale below a minimum, q[64], d, dmin
bool unpack_q2_k(From block, CodedRows to) {
  for (int half = 0; half < 2; ++half) spread<2, 32>(block + 16 + 32 * half, to.codes + 128 * half);
  for (int i = 0; i < 16; ++i) spread<4, 1>(block + i, to.subscales + 2 * i);
  return put_halves(to.scales, block + 80);
}

// h[32], q[64], the scales' lower bits [8] and upper bits [4], d. It is held as Q6_K.
bool unpack_q3_k(From block, CodedRows to) {
  for (int half = 0; half < 2; ++half) spread<2, 32>(block + 32 + 32 * half, to.codes + 128 * half);
  spread<1, 32, 2>(block, to.codes);
  std::for_each_n(to.codes, 256, [](uint8_t& code) { code += 32 - 4; });
  spread<4, 8>(block + 96, to.subscales);
  spread<2, 4, 4>(block + 104, to.subscales);
  std::for_each_n(to.subscales, 16, [](uint8_t& scale) { scale -= 32; });
  return put_scale(to.scales, block + 108, 32);
}

// d, dmin, s[12], and in Q5_K h[32], then q[128]
template <int kHighBytes>
bool unpack_q4_or_q5_k(From block, CodedRows to) {
  for (int i = 0; i < 4; ++i) spread<4, 32>(block + 16 + kHighBytes + 32 * i, to.codes + 64 * i);
  if constexpr (kHighBytes > 0) spread<1, kHighBytes, 4>(block + 16, to.codes);
  spread_sixes(block + 4, to.subscales);
  return put_halves(to.scales, block);
}

// q[128], h[64], signed s[16], d
bool unpack_q6_k(From block, CodedRows to) {
  for (int half = 0; half < 2; ++half) {
    spread<4, 64>(block + 64 * half, to.codes + 128 * half);
    spread<2, 32, 4>(block + 128 + 32 * half, to.codes + 128 * half);
  }
  std::copy_n(block + 192, 16, to.subscales);
  return put_scale(to.scales, block + 208, 32);
}

// d, q[16]
bool unpack_iq4_nl(From block, CodedRows to) {
  spread_levels(block + 2, to.codes);
  return put_scale(to.scales, block, kMiddleCode);
}

// d, the scales' upper bits [2] and lower bits [4], q[128]. A scale times d has 16 bits.
bool unpack_iq4_xs(From block, CodedRows to) {
  for (int i = 0; i < 8; ++i) {
    const int lower = block[4 + i / 2] >> 4 * (i % 2) & 15;
    const int upper = word_at<uint16_t>(block + 2) >> 2 * i & 3;
    spread_levels(block + 8 + 16 * i, to.codes + 32 * i);
    put_scale(to.scales + i, block, kMiddleCode, lower + 16 * upper - 32);
  }
  return is_finite_half(block);
}

// An exponent, q[16]
bool unpack_mxfp4(From block, CodedRows to) {
  spread<4, 16>(block + 1, to.codes);
  *to.scales = GroupScale::of_e8m0(block[0]);
  return block[0] != 255;
}

struct TensorType {
  uint32_t id;
  std::string_view name;
  int weights, bytes;  // of a block
  DType dtype;         // if it has no format
  WeightFormat format;
  bool (*unpack)(From, CodedRows);  // false if a scale is not finite
};

using enum QuantType;

constexpr TensorType kTensorTypes[] = {
    {0, "F32", 1, 4, DType::kF32},
    {1, "F16", 1, 2, DType::kF16},
    {30, "BF16", 1, 2, DType::kBF16},
    {2, "Q4_0", 32, 18, {}, {kInt4, 32}, unpack_q4_0},
    {3, "Q4_1", 32, 20, {}, {kQ4K, 32}, unpack_q4_1},
    {6, "Q5_0", 32, 22, {}, {kInt8, 32}, unpack_q5_0},
    {7, "Q5_1", 32, 24, {}, {kQ5K, 32}, unpack_q5_1},
    {8, "Q8_0", 32, 34, {}, {kInt8, 32}, unpack_q8_0},
    {10, "Q2_K", 256, 84, {}, {kQ2K, 256}, unpack_q2_k},
    {11, "Q3_K", 256, 110, {}, {kQ6K, 256}, unpack_q3_k},
    {12, "Q4_K", 256, 144, {}, {kQ4K, 256}, unpack_q4_or_q5_k<0>},
    {13, "Q5_K", 256, 176, {}, {kQ5K, 256}, unpack_q4_or_q5_k<32>},
    {14, "Q6_K", 256, 210, {}, {kQ6K, 256}, unpack_q6_k},
    {20, "IQ4_NL", 32, 18, {}, {kInt8, 32}, unpack_iq4_nl},
    {23, "IQ4_XS", 256, 136, {}, {kInt8, 32}, unpack_iq4_xs},
    {39, "MXFP4", 32, 17, {}, {kMxfp4, 32}, unpack_mxfp4},
};

constexpr std::pair<uint32_t, std::string_view> kOtherTypes[] = {
    {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
    {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"},   {24, "I8"},     {25, "I16"},
    {26, "I32"},   {27, "I64"},   {28, "F64"},     {29, "IQ1_M"},  {34, "TQ1_0"},
    {35, "TQ2_0"}, {40, "NVFP4"}, {41, "Q1_0"},    {42, "Q2_0"},   {43, "F8_E4M3"},
};

const TensorType& find_type(uint32_t id, const std::string& description) {
  for (const TensorType& type : kTensorTypes) {
    if (type.id == id) return type;
  }
  std::string name = std::to_string(id);
  for (const auto& [other, its_name] : kOtherTypes) {
    if (other == id) name = its_name;
  }
  fail<ModelError>(description, " is of type ", name, ", which is not supported; use a file with ",
                   "only these: ", join(kTensorTypes, ", ", &TensorType::name));
}

class BlockCodes final : public StoredCodes {
 public:
  BlockCodes(const TensorType& type, const uint8_t* data, size_t row_bytes, int rows, int columns,
             std::string description)
      : StoredCodes({.rows = rows, .columns = columns, .format = type.format}),
        type_(type),
        data_(data),
        row_bytes_(row_bytes),
        description_(std::move(description)) {}

  void read(int first_row, int count, CodedRows to) const override {
    const int groups = type_.format.groups(type_.weights);
    const int subscales = type_.format.subscales(type_.weights);
    for (int row = first_row; row < first_row + count; ++row) {
      const uint8_t* block = data_ + row * row_bytes_;
      for (int column = 0; column < header().columns; column += type_.weights) {
        if (!type_.unpack(block, to)) {
          fail<ModelError>(description_, " is damaged, since a scale in row ", row,
                           " is not finite", kDownloadAgain);
        }
        block += type_.bytes;
        to = {to.codes + type_.weights, to.scales + groups, to.subscales + subscales};
      }
    }
  }

  std::shared_ptr<const StoredCodes> slice_columns(int first, int count) const override {
    if (first % type_.weights != 0 || count % type_.weights != 0) return nullptr;
    return std::make_shared<BlockCodes>(type_, data_ + first / type_.weights * type_.bytes,
                                        row_bytes_, header().rows, count, description_);
  }

 private:
  const TensorType& type_;
  const uint8_t* data_;
  size_t row_bytes_;
  std::string description_;
};

}  // namespace

StoredMatrix view_rows(uint32_t type_id, std::span<const std::byte> data, int rows, int columns,
                       const std::string& description) {
  const TensorType& type = find_type(type_id, description);
  if (columns % type.weights != 0) {
    fail<ModelError>(description, " has rows of ", columns, ", which are not whole blocks of ",
                     type.name, kConvertAgain);
  }
  const size_t row_bytes = static_cast<size_t>(columns) / type.weights * type.bytes;
  const size_t bytes = rows * row_bytes;
  if (bytes > data.size()) {
    fail<ModelError>(description, " runs past the end of the file, which is cut off or damaged",
                     kDownloadAgain);
  }
  if (!type.format.quantized()) {
    return {TensorView{type.dtype, data.data(), rows, columns, columns}, bytes};
  }
  const auto* blocks = reinterpret_cast<const uint8_t*>(data.data());
  return {Matrix(std::make_shared<BlockCodes>(type, blocks, row_bytes, rows, columns, description)),
          bytes};
}

}  // namespace warpfuse::gguf
