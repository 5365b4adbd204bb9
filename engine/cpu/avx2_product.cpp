// Every kind of matrix is read as exact FP32 weights, which then take the same arithmetic.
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

// Readers of a panel's columns, from one input on.

struct Column {
  __m256 low, high;  // rows 0 to 7, and 8 to 15
};

template <class Element>
class FloatReader {
 public:
  // A tile of few rows takes several panels, to keep enough sums and enough loads in flight.
  static constexpr int panels_for(int rows) { return std::max(4 / rows, 1); }
  static int run_length(const PackedMatrix& /*matrix*/) { return kSumBlock; }

  void start(const PackedMatrix& matrix, int output, int input) {
    next_ = matrix.address<Element>(output, input);
  }

  void prefetch() const { __builtin_prefetch(next_ + kPrefetchBytes / sizeof(Element)); }

  WARPFUSE_AVX2 Column read() {
    const Column column{load(next_), load(next_ + kLanes)};
    next_ += kPanelRows;
    return column;
  }

 private:
  const Element* next_;
};

// A weight is code × step + offset. A scale has 16 significant bits, so none of that rounds.
template <Codes kCodes>
class CodeReader {
 public:
  // A panel's steps and offsets take four registers.
  static constexpr int panels_for(int rows) { return rows == 1 ? 2 : 1; }
  // The columns that may be read after one start(), all of which are in one group.
  static int run_length(const PackedMatrix& matrix) {
    return std::min(kSumBlock, matrix.format.group_size);
  }

  WARPFUSE_AVX2 void start(const PackedMatrix& matrix, int output, int input) {
    next_ = matrix.codes_at(output / kPanelRows, input);
    const GroupScale* scales = matrix.scales_at(output / kPanelRows, input);
    __builtin_prefetch(scales + kPrefetchBytes / sizeof(GroupScale) / 4);
    low_ = line_of(scales);
    high_ = line_of(scales + kLanes);
  }

  void prefetch() const { __builtin_prefetch(next_ + kPrefetchBytes); }

  WARPFUSE_AVX2 Column read() {
    const Column codes = unpack(next_);
    next_ += column_bytes(kCodes);
    return {_mm256_fmadd_ps(codes.low, low_.step, low_.offset),
            _mm256_fmadd_ps(codes.high, high_.step, high_.offset)};
  }

 private:
  struct Line {
    __m256 step, offset;
  };

  WARPFUSE_AVX2 static Line line_of(const GroupScale* scales) {
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(scales));
    const __m256i zero_bits = _mm256_set1_epi32(0xff);
    const __m256 scale = _mm256_castsi256_ps(_mm256_andnot_si256(zero_bits, words));
    if (kCodes == Codes::kFp8) return {scale * splat(0x1p8F), splat(0)};
    const __m256 zero = _mm256_cvtepi32_ps(words & zero_bits);
    return {scale, zero * splat(kCodes == Codes::kInt4 ? -1.0F / kInt4ZeroSteps : -1) * scale};
  }

  WARPFUSE_AVX2 static __m256i load_bytes(const uint8_t* bytes) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes)));
  }

  WARPFUSE_AVX2 static Column unpack(const uint8_t* codes) {
    if constexpr (kCodes == Codes::kInt8) {
      return {_mm256_cvtepi32_ps(load_bytes(codes)),
              _mm256_cvtepi32_ps(load_bytes(codes + kLanes))};
    } else if constexpr (kCodes == Codes::kInt4) {
      const __m256i pairs = load_bytes(codes);
      return {_mm256_cvtepi32_ps(pairs & _mm256_set1_epi32(0xf)),
              _mm256_cvtepi32_ps(_mm256_srli_epi32(pairs, 4))};
    } else {
      // With a zero above its exponent, an E4M3 code is an FP16 number 2⁸ times too small.
      const __m256i wide =
          _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
      const __m256i halves =
          _mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(wide, 7));
      return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
              _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    }
  }

  const uint8_t* next_;
  Line low_, high_;
};

// Tiles.

template <class Reader, int kRows, int kPanels>
WARPFUSE_AVX2 void multiply_tile(const Product& product, int first_row, int first_output) {
  const Rows x = product.x.from(first_row);
  const Rows y = product.y.from(first_row, first_output);
  const Range inputs = product.inputs;
  const PackedMatrix matrix = product.matrix;

  for (int input = inputs.begin; input < inputs.end;) {
    const int block_end = std::min(input + kSumBlock, inputs.end);
    Column sums[kRows][kPanels] = {};
    while (input < block_end) {
      Reader readers[kPanels];
#pragma GCC unroll 8
      for (int panel = 0; panel < kPanels; ++panel) {
        readers[panel].start(matrix, first_output + panel * kPanelRows, input);
      }
      for (const int end = std::min(input + Reader::run_length(matrix), block_end); input < end;
           ++input) {
#pragma GCC unroll 8
        for (int panel = 0; panel < kPanels; ++panel) {
          if (kRows < kTileRows) readers[panel].prefetch();
          const Column weights = readers[panel].read();
#pragma GCC unroll 8
          for (int row = 0; row < kRows; ++row) {
            const __m256 factor = splat(x[row][input]);
            Column& sum = sums[row][panel];
            sum.low = _mm256_fmadd_ps(factor, weights.low, sum.low);
            sum.high = _mm256_fmadd_ps(factor, weights.high, sum.high);
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int panel = 0; panel < kPanels; ++panel) {
        float* total = y[row] + panel * kPanelRows;
        store(load(total) + sums[row][panel].low, total);
        store(load(total + kLanes) + sums[row][panel].high, total + kLanes);
      }
    }
  }
}

// Takes kRows rows, or as many as are left.
template <class Reader, int kRows>
void multiply_rows(const Product& product, int first_row) {
  if constexpr (kRows > 1) {
    if (product.rows - first_row < kRows)
      return multiply_rows<Reader, kRows - 1>(product, first_row);
  }
  constexpr int kPanels = Reader::panels_for(kRows);
  int output = product.outputs.begin;
  for (; output + kPanels * kPanelRows <= product.outputs.end; output += kPanels * kPanelRows) {
    multiply_tile<Reader, kRows, kPanels>(product, first_row, output);
  }
  for (; output < product.outputs.end; output += kPanelRows) {
    multiply_tile<Reader, kRows, 1>(product, first_row, output);
  }
}

template <class Element>
void multiply_floats(const Product& product) {
  Product block = product;
  for (int input = product.inputs.begin; input < product.inputs.end; input += kCacheBlock) {
    block.inputs = {input, std::min(input + kCacheBlock, product.inputs.end)};
    for (int row = 0; row < product.rows; row += kTileRows) {
      multiply_rows<FloatReader<Element>, kTileRows>(block, row);
    }
  }
}

// Codes.

// Up to this many rows, codes are unpacked in registers. More rows share a panel of floats.
constexpr int kRegisterRows = 4;

// Inputs of that panel, which then fills half of the L1 cache.
constexpr int kWidenedInputs = 4 * kSumBlock;

template <Codes kCodes>
WARPFUSE_AVX2 void widen_panel(const PackedMatrix matrix, int output, Range inputs, float* to) {
  const int run = CodeReader<kCodes>::run_length(matrix);
  for (int input = inputs.begin; input < inputs.end;) {
    CodeReader<kCodes> reader;
    reader.start(matrix, output, input);
    for (const int end = std::min(input + run, inputs.end); input < end;
         ++input, to += kPanelRows) {
      reader.prefetch();
      const Column weights = reader.read();
      store(weights.low, to);
      store(weights.high, to + kLanes);
    }
  }
}

template <Codes kCodes>
void multiply_codes(const Product& product) {
  if (product.rows <= kRegisterRows)
    return multiply_rows<CodeReader<kCodes>, kRegisterRows>(product, 0);
  alignas(32) float panel[kWidenedInputs * kPanelRows];
  for (int input = product.inputs.begin; input < product.inputs.end; input += kWidenedInputs) {
    const int count = std::min(kWidenedInputs, product.inputs.end - input);
    for (int output = product.outputs.begin; output < product.outputs.end; output += kPanelRows) {
      widen_panel<kCodes>(product.matrix, output, {input, input + count}, panel);
      multiply_floats<float>(
          {.x = product.x.from(0, input),
           .y = product.y.from(0, output),
           .rows = product.rows,
           .matrix = {DType::kF32, kPanelRows, count, reinterpret_cast<std::byte*>(panel)},
           .outputs = {0, kPanelRows},
           .inputs = {0, count}});
    }
  }
}

}  // namespace

void multiply(const Product& product) {
  const Codes codes = product.matrix.format.codes;
  if (codes == Codes::kInt8) return multiply_codes<Codes::kInt8>(product);
  if (codes == Codes::kFp8) return multiply_codes<Codes::kFp8>(product);
  if (codes == Codes::kInt4) return multiply_codes<Codes::kInt4>(product);
  with_element_type(product.matrix.dtype,
                    [&]<class Element>() { multiply_floats<Element>(product); });
}

}  // namespace warpfuse::cpu::avx2

#endif
