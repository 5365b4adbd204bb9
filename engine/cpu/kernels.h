// The inner loops of the stages, in one table per instruction set. Each call is one thread's task.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/cutoff.h"
#include "cpu/kv_pool.h"
#include "cpu/packed_matrix.h"
#include "model/spec.h"

namespace warpfuse::cpu {

// A view of FP32 rows.
struct Rows {
  float* data = nullptr;
  size_t stride = 0;

  float* operator[](int row) const { return data + row * stride; }
  Rows from(int row, int column = 0) const { return {(*this)[row] + column, stride}; }
};

struct Range {
  int begin = 0;
  int end = 0;  // one past the last
};

inline constexpr int kMaxProductRows = 192;

// y[row][output] += Σ x[row][input] × matrix[output][input]
struct Product {
  Rows x, y;
  int rows = 0;
  PackedMatrix matrix;
  Range outputs;  // whole panels
  Range inputs;   // of a quantised matrix, they begin at 0
};

inline constexpr int kMaxQueryHeads = 6;

// Some of one row's query heads, all of which read the same KV head.
struct Queries {
  Rows heads;  // [count, head_size], which the results replace
  int count = 0;
  int head_size = 0;
  float scale = 1;
  const KvPool* pool = nullptr;
  KvPool::Head source;
  const int32_t* pages = nullptr;
  Range positions;  // what the row sees; nothing else in the pages may reach the result
};

// A row's result never depends on the other rows or outputs of a call.
struct Kernels {
  const char* name;
  void (*multiply)(const Product& product);
  void (*attend)(const Queries& queries);
  void (*activate)(Activation activation, std::span<float> values);
  float (*cutoff)(std::span<Candidate> candidates, uint64_t limit);
};

// Plain loops in double precision: the specification, and what any processor can run.
const Kernels& reference_kernels();

// Null unless the processor has AVX2, FMA and F16C.
const Kernels* avx2_kernels();

}  // namespace warpfuse::cpu
