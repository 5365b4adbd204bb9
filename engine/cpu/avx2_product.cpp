// Products: one tile loop, and a reader for each kind of matrix.
#ifdef __x86_64__

#include <algorithm>

#include "cpu/avx2.h"

namespace warpfuse::cpu::avx2 {
namespace {

// Inputs summed from zero before they join the total. One long chain would round several times
// worse. Every tile shape cuts at the same inputs, which is why all give a row the same bits.
constexpr int kSumBlock = 64;

// Inputs whose weights stay in the L2 cache while every row passes over them.
constexpr int kCacheBlock = 8 * kSumBlock;

// With two vectors a panel, 12 sums, 2 weights and an input fill 15 of the 16 registers.
constexpr int kTileRows = 6;

// How far ahead a tile of few rows, which waits on memory, asks for its weights.
constexpr int kPrefetchBytes = 1024;

// A value for each row of a panel.
struct Column {
  __m256 low, high;  // rows 0 to 7, and 8 to 15
};

// A reader gives the columns of a block of inputs, and then finishes their weighted sum.

template <class Element>
struct FloatReader {
  static constexpr int kColumnBytes = kPanelRows * sizeof(Element);
  static constexpr bool kHasZeros = false;

  static int block_size(const PackedMatrix& /*matrix*/) { return kSumBlock; }

  WARPFUSE_AVX2 static Column read(const std::byte* column) {
    const auto* elements = reinterpret_cast<const Element*>(column);
    return {load(elements), load(elements + kLanes)};
  }

  WARPFUSE_AVX2 static Column finish(Column sum, const PackedMatrix& /*matrix*/, int /*panel*/,
                                     int /*input*/, float /*input_sum*/) {
    return sum;
  }
};

// Decode is bound by arithmetic, not by memory, unless scales and zeros stay out of the inner loop:
// Σ x × (code - zero) × scale = (Σ x × code - zero × Σ x) × scale.
template <Codes kCodes>
struct CodeReader {
  static constexpr int kColumnBytes = column_bytes(kCodes);
  static constexpr bool kHasZeros = kCodes != Codes::kFp8;

  static int block_size(const PackedMatrix& matrix) {
    return std::min(kSumBlock, matrix.format.group_size);
  }

  WARPFUSE_AVX2 static Column read(const std::byte* column) {
    if constexpr (kCodes == Codes::kInt8) {
      return {_mm256_cvtepi32_ps(load_bytes(column)),
              _mm256_cvtepi32_ps(load_bytes(column + kLanes))};
    } else if constexpr (kCodes == Codes::kInt4) {
      // Whole bytes stand in for their high halves, until finish().
      const __m256i pairs = load_bytes(column);
      return {_mm256_cvtepi32_ps(pairs & _mm256_set1_epi32(0xf)), _mm256_cvtepi32_ps(pairs)};
    } else {
      // With a zero above its exponent, an E4M3 code is an FP16 number 2⁸ times too small.
      const __m256i wide =
          _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(column)));
      const __m256i halves =
          _mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(wide, 7));
      return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
              _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    }
  }

  WARPFUSE_AVX2 static Column finish(Column sum, const PackedMatrix& matrix, int panel, int input,
                                     float input_sum) {
    if (kCodes == Codes::kInt4) sum.high = (sum.high - sum.low) * splat(1.0F / 16);
    const GroupScale* scales = matrix.scales_at(panel, input);
    __builtin_prefetch(scales + kScalesAhead);
    return {scaled(sum.low, scales, input_sum), scaled(sum.high, scales + kLanes, input_sum)};
  }

 private:
  static constexpr int kScalesAhead = 4 * kPanelRows;

  WARPFUSE_AVX2 static __m256i load_bytes(const std::byte* bytes) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes)));
  }

  WARPFUSE_AVX2 static __m256 scaled(__m256 sums, const GroupScale* scales, float input_sum) {
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(scales));
    const __m256i zero_bits = _mm256_set1_epi32(0xff);
    const __m256 scale = _mm256_castsi256_ps(_mm256_andnot_si256(zero_bits, words));
    if (kCodes == Codes::kFp8) return sums * splat(0x1p8F) * scale;
    const __m256 per_zero = splat(kCodes == Codes::kInt4 ? input_sum / kInt4ZeroSteps : input_sum);
    return _mm256_fnmadd_ps(_mm256_cvtepi32_ps(words & zero_bits), per_zero, sums) * scale;
  }
};

// [block][row]: Σ x over each block of inputs, for a tile's rows and a cache block.
using InputSums = float[kCacheBlock / kSmallestGroup][kTileRows];

WARPFUSE_AVX2 float sum_of(const float* values, int count) {
  __m256 lanes = splat(0);
  for (; count >= kLanes; count -= kLanes, values += kLanes) lanes += load(values);
  float sum = ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) +
              ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
  for (int index = 0; index < count; ++index) sum += values[index];
  return sum;
}

void sum_inputs(Rows x, int rows, Range inputs, int block_size, InputSums& sums) {
  for (int block = 0, begin = inputs.begin; begin < inputs.end; ++block, begin += block_size) {
    const int count = std::min(block_size, inputs.end - begin);
    for (int row = 0; row < rows; ++row) sums[block][row] = sum_of(x[row] + begin, count);
  }
}

template <class Reader, int kRows, int kPanels>
WARPFUSE_AVX2 void multiply_tile(const Product& product, int first_row, int first_output,
                                 const InputSums& input_sums) {
  const Rows x = product.x.from(first_row);
  const Rows y = product.y.from(first_row, first_output);
  const Range inputs = product.inputs;
  const PackedMatrix matrix = product.matrix;
  const int block_size = Reader::block_size(matrix);
  const int first_panel = first_output / kPanelRows;
  const size_t panel_bytes = size_t{Reader::kColumnBytes} * matrix.columns;
  const std::byte* column =
      matrix.data + first_panel * panel_bytes + inputs.begin * size_t{Reader::kColumnBytes};

  for (int block = 0, begin = inputs.begin; begin < inputs.end; ++block, begin += block_size) {
    const int end = std::min(begin + block_size, inputs.end);
    Column sums[kRows][kPanels] = {};
    for (int input = begin; input < end; ++input, column += Reader::kColumnBytes) {
#pragma GCC unroll 8
      for (int panel = 0; panel < kPanels; ++panel) {
        if (kRows < kTileRows) __builtin_prefetch(column + panel * panel_bytes + kPrefetchBytes);
        const Column weights = Reader::read(column + panel * panel_bytes);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          const __m256 factor = splat(x[row][input]);
          Column& sum = sums[row][panel];
          sum.low = _mm256_fmadd_ps(factor, weights.low, sum.low);
          sum.high = _mm256_fmadd_ps(factor, weights.high, sum.high);
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int panel = 0; panel < kPanels; ++panel) {
        const Column sum = Reader::finish(sums[row][panel], matrix, first_panel + panel, begin,
                                          input_sums[block][row]);
        float* total = y[row] + panel * kPanelRows;
        store(load(total) + sum.low, total);
        store(load(total + kLanes) + sum.high, total + kLanes);
      }
    }
  }
}

// Few rows take several panels at once, to keep enough sums and enough loads in flight.
template <class Reader, int kRows = kTileRows>
void multiply_rows(const Product& product, int first_row) {
  if constexpr (kRows > 1) {
    if (product.rows - first_row < kRows)
      return multiply_rows<Reader, kRows - 1>(product, first_row);
  }
  InputSums input_sums = {};
  if (Reader::kHasZeros) {
    sum_inputs(product.x.from(first_row), kRows, product.inputs, Reader::block_size(product.matrix),
               input_sums);
  }
  constexpr int kPanels = std::max(4 / kRows, 1);
  int output = product.outputs.begin;
  for (; output + kPanels * kPanelRows <= product.outputs.end; output += kPanels * kPanelRows) {
    multiply_tile<Reader, kRows, kPanels>(product, first_row, output, input_sums);
  }
  for (; output < product.outputs.end; output += kPanelRows) {
    multiply_tile<Reader, kRows, 1>(product, first_row, output, input_sums);
  }
}

template <class Reader>
void multiply_with(const Product& product) {
  Product block = product;
  for (int input = product.inputs.begin; input < product.inputs.end; input += kCacheBlock) {
    block.inputs = {input, std::min(input + kCacheBlock, product.inputs.end)};
    for (int row = 0; row < product.rows; row += kTileRows) multiply_rows<Reader>(block, row);
  }
}

}  // namespace

void multiply(const Product& product) {
  const Codes codes = product.matrix.format.codes;
  if (codes == Codes::kInt8) return multiply_with<CodeReader<Codes::kInt8>>(product);
  if (codes == Codes::kFp8) return multiply_with<CodeReader<Codes::kFp8>>(product);
  if (codes == Codes::kInt4) return multiply_with<CodeReader<Codes::kInt4>>(product);
  with_element_type(product.matrix.dtype,
                    [&]<class Element>() { multiply_with<FloatReader<Element>>(product); });
}

}  // namespace warpfuse::cpu::avx2

#endif
