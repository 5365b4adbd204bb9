#include "cuda/runtime/pack.h"

#include "cuda/common/element.cuh"
#include "cuda/common/handles.h"
#include "cuda/common/ptx/math.cuh"
#include "cuda/common/reduce.cuh"
#include "quant/quantizer.h"
#include "quant/row_quantizer.h"

namespace warpfuse::cuda {
namespace {

constexpr int kPackThreads = 256;
constexpr int kQuantizedRows = 64;  // by one CTA, a thread each

template <class From>
__device__ __forceinline__ float element(const TensorView& rows, int row, int column) {
  return reinterpret_cast<const From*>(
      rows.data)[row * rows.row_stride + column * rows.column_stride];
}

// Writes the four inputs of one output that share a word: `first`, the next, and those 8 further
// on. The rest of the word may come from another tensor.
template <class CodeOf>
__device__ __forceinline__ void put_codes(const PackedMatrix& matrix, int output, int first,
                                          CodeOf code_of) {
  const auto put = [&](auto place_of, int lowest, uint32_t mask) {
    uint32_t bits = 0;
#pragma unroll
    for (const int offset : {0, 1, 8, 9})
      bits |= (code_of(first + offset) >> lowest & mask) << place_of(first + offset).shift;
    atomicOr(place_of(first).word, bits);
  };
  const bool has_high_bits = matrix.layout.bits() % 4 != 0;
  put([&](int input) { return matrix.code_of(output, input); }, 0, has_high_bits ? 0xfU : 0xffU);
  if (has_high_bits) put([&](int input) { return matrix.high_bits_of(output, input); }, 4, 0xfU);
}

__device__ __forceinline__ int first_of_quad(int quad) { return quad / 4 * 16 + quad % 4 * 2; }

template <class From, class To>
__global__ void convert(const TensorView rows, const PackTarget target) {
  const int output = target.output_of(blockIdx.x);
  for (int input = threadIdx.x; input < rows.columns; input += kPackThreads) {
    static_cast<To*>(target.matrix.data)[index_in_matrix(output, input, target.matrix.blocks)] =
        static_cast<To>(element<From>(rows, blockIdx.x, input));
  }
}

// A CTA writes its row. The padding's inputs are zeros, so its codes do not matter.
template <class CodeOf, class ScaleOf>
__device__ __forceinline__ void put_row(const PackTarget& target, int columns, CodeOf code_of,
                                        ScaleOf scale_of) {
  const int output = target.output_of(blockIdx.x);
  for (int quad = threadIdx.x; first_of_quad(quad) < columns; quad += kPackThreads) {
    put_codes(target.matrix, output, first_of_quad(quad),
              [&](int input) -> uint8_t { return input < columns ? code_of(input) : 0; });
  }
  // The matrix may hold smaller groups than the rows have
  const PackedMatrix& matrix = target.matrix;
  const int size = matrix.layout.group_size();
  for (int input = threadIdx.x * size; input < columns; input += kPackThreads * size) {
    const GroupScale scale = scale_of(input / target.format.group_size);
    if (matrix.layout.type == QuantType::kMxfp4) {
      *matrix.e8m0_of(output, input) = scale.e8m0();
    } else if (matrix.layout.has_subscales()) {
      *matrix.group_scale_of(output, input) = scale;
    } else {
      *matrix.scale_of(output, input) = scale;
    }
  }
}

// `subscales` are the `count` of the CTA's row.
__device__ __forceinline__ void put_subscales(const PackTarget& target, const uint8_t* subscales,
                                              int count) {
  const int each = block_subscales(target.format.type);
  for (int block = threadIdx.x; block * each < count; block += kPackThreads) {
    uint32_t word = 0;
    for (int i = 0; i < min(each, count - block * each); ++i)
      word |= uint32_t{subscales[block * each + i]} << i * 32 / each;
    *target.matrix.subscales_of(target.output_of(blockIdx.x), block * kBlockColumns) = word;
  }
}

// `subscales` counts those of one row.
__global__ void arrange(const CodedRows rows, const int columns, const int subscales,
                        const PackTarget target) {
  const uint8_t* codes = rows.codes + static_cast<size_t>(blockIdx.x) * columns;
  const GroupScale* scales = rows.scales + blockIdx.x * target.format.groups(columns);
  put_row(
      target, columns, [&](int input) { return codes[input]; },
      [&](int group) { return scales[group]; });
  if (subscales > 0) put_subscales(target, rows.subscales + blockIdx.x * subscales, subscales);
}

template <class From>
__global__ void quantize_channel(const TensorView rows, const ColumnWeights weights,
                                 const PackTarget target) {
  const auto value = [&](int column) {
    const int input = weights.order != nullptr ? weights.order[column] : column;
    return element<From>(rows, blockIdx.x, input) * weights.scales[input];
  };
  float largest = 0;
  for (int column = threadIdx.x; column < rows.columns; column += kPackThreads) {
    largest = ptx::larger_magnitude(largest, value(column));
  }
  const RowQuantizer quantizer{target.format.type};
  const GroupScale scale = quantizer.stored_scale(largest_in_cta(largest));
  const float inverse = 1 / scale.scale();
  put_row(
      target, rows.columns, [&](int column) { return quantizer.code(value(column) * inverse); },
      [&](int /*group*/) { return scale; });
}

// A CTA takes one group of its rows.
template <class From>
__global__ void quantize(const TensorView rows, const ColumnWeights weights,
                         const PackTarget target) {
  __shared__ float values[kQuantizedRows][kLargestFittedGroup + 1];  // padded across banks
  const int size = target.format.group_size;
  const int first_row = blockIdx.x * kQuantizedRows;
  const int first = blockIdx.y * size;
  const int row_count = min(kQuantizedRows, static_cast<int>(rows.rows) - first_row);
  const int count = min(size, static_cast<int>(rows.columns) - first);
  for (int i = threadIdx.x; i < size; i += kQuantizedRows) {
    const float scale = weights.scales[first + i];
#pragma unroll 8
    for (int row = 0; row < row_count; ++row) {
      values[row][i] = i < count ? element<From>(rows, first_row + row, first + i) * scale : 0;
    }
  }
  __syncthreads();
  if (threadIdx.x >= row_count) return;

  const GroupQuantizer group(target.format, values[threadIdx.x], weights.importance + first);
  const int output = target.output_of(first_row + threadIdx.x);
  *target.matrix.scale_of(output, first) = group.scale();
  for (int quad = 0; first_of_quad(quad) < count; ++quad) {
    put_codes(target.matrix, output, first + first_of_quad(quad),
              [&](int input) { return group.code(input - first); });
  }
}

}  // namespace

void pack_floats(const TensorView& rows, DType dtype, const PackTarget& target,
                 cudaStream_t stream) {
  with_type(rows.dtype, [&]<class From>() {
    with_type(dtype, [&]<class To>() {
      convert<From, To><<<rows.rows, kPackThreads, 0, stream>>>(rows, target);
    });
  });
  check(cudaGetLastError(), "packing the weights");
}

void pack_codes(CodedRows rows, int count, int columns, const PackTarget& target,
                cudaStream_t stream) {
  arrange<<<count, kPackThreads, 0, stream>>>(rows, columns, target.format.subscales(columns),
                                              target);
  check(cudaGetLastError(), "packing the weights");
}

void quantize_and_pack(const TensorView& rows, ColumnWeights weights, const PackTarget& target,
                       cudaStream_t stream) {
  const dim3 grid(ceil_div<int>(rows.rows, kQuantizedRows), target.format.groups(rows.columns));
  with_type(rows.dtype, [&]<class From>() {
    if (target.format.per_channel) {
      quantize_channel<From><<<rows.rows, kPackThreads, 0, stream>>>(rows, weights, target);
    } else {
      quantize<From><<<grid, kQuantizedRows, 0, stream>>>(rows, weights, target);
    }
  });
  check(cudaGetLastError(), "quantising the weights");
}

}  // namespace warpfuse::cuda
