// The inner loops of the stages, in one table per instruction set. Each call is one thread's task.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "cpu/cutoff.h"
#include "cpu/kv_pool.h"
#include "cpu/packed_matrix.h"
#include "model/plan.h"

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

// Every instruction set works on tiles whose rows divide this.
inline constexpr int kMaxTileRows = 12;

// The most inputs whose products are summed from zero before they join a total. One long chain
// would round several times worse, and integer sums would overflow.
inline constexpr int kSpan = 128;

// Products.

struct Product {
  PackedMatrix matrix;
  const float* bias = nullptr;  // [panels × kPanelRows]
  RowQuantizer quantizer;       // of x. If it has codes, the matrix takes_quantized_inputs()
  bool exact = false;           // else x may be rounded to 16 bits to meet integer codes

  int rows = 0;
  std::byte* operands = nullptr;  // x, in a form of the kernels' own

  // A gate is the first half of each panel. Heads that are to join the cache are only stored.
  Epilogue epilogue = Epilogue::kStore;
  Activation activation = Activation::kSilu;
  float swiglu_limit = 0;  // as in Mixture
  Rows aux, y;             // have room for whole panels, and may be the same
};

constexpr size_t operand_bytes(int rows, int columns) {
  return sizeof(float) * round_up(rows, kMaxTileRows) * round_up(columns, kSpan);
}

// Attention.

// A softmax-weighted sum of some values, before it is divided by its total weight.
struct WeightedSum {
  alignas(64) float sums[kMaxHeadSize];
  float peak;  // the highest score, to which the weights are relative; the lowest float if none
  float total;
};

struct Query {
  const float* head = nullptr;
  Range positions;  // what it sees, which may be nothing; nothing else may reach its result
  WeightedSum* result = nullptr;
};

// At most kMaxTileRows queries that read one KV head of one sequence.
struct Queries {
  std::span<const Query> each;
  float scale = 1;
  const KvPool* pool = nullptr;
  int kv_head = 0;
  const int32_t* pages = nullptr;
};

// Attention's backward pass. A score is symmetric in its query and its key, so one kernel takes
// queries past the keys and keys past the queries, and each gradient has one owner.
struct GradientTile {
  using TileRows = float[kMaxTileRows][kSpan];

  int rows = 0;
  Range positions[kMaxTileRows];  // of the other side, that each row meets
  alignas(64) TileRows heads{};   // queries, or keys
  TileRows partners{};            // the gradients of their results, or their values
  TileRows head_gradients{};      // added to
  TileRows value_gradients{};     // added to, if the rows are keys
};

struct GradientPass {
  bool rows_are_keys = false;
  float scale = 1;
  // The other side, with pages in their order. Each of its two arrays is a head of the pool, both
  // as keys and as values.
  const KvPool* pool = nullptr;
  int head = 0;
  int partner = 0;
  // By query: from the tile's first row on or, if the rows are keys, in whole pages.
  const float* log_sums = nullptr;
  const float* offsets = nullptr;  // the result · its gradient
};

// The gated delta rule.

// One row of one value head, ready for step 4 of DeltaRule.
struct DeltaRow {
  alignas(64) float query[kMaxDeltaHeadSize];
  float key[kMaxDeltaHeadSize];
  float value[kMaxDeltaHeadSize];  // with zeros up to a whole panel; it becomes Sᵀq
  float decay;                     // exp(g)
  float beta;
};

// Sampling, as model/sampling.h specifies it.

struct Peak {
  int32_t token = 0;    // the first with the highest score; valid even if that is NaN
  bool finite = false;  // whether every score is
};

// The tokens that may be drawn: those with a score of at least `lowest`.
struct Candidates {
  std::span<const float> scores;
  float lowest = std::numeric_limits<float>::lowest();
  float best = 0;
  float temperature = 1;
};

// A result never depends on the other rows, queries or panels of a call.
struct Kernels {
  const char* name;

  void (*widen_row)(DType dtype, const std::byte* x, float* y, int size);
  void (*narrow_row)(DType dtype, const float* x, std::byte* y, int size);

  // `y` may be `x`.
  void (*normalize)(const Norm& norm, const float* x, float* y, int size);
  void (*activate_row)(Activation activation, const float* x, float* y, int size);
  void (*softmax)(const float* x, float* y, int size);
  // In place: x × sigmoid(gate), and the cap of Sample.
  void (*gate_row)(const float* gates, float* x, int size);
  void (*cap_row)(float cap, float* x, int size);

  // Every row of x is prepared, by any threads, and then the panels are multiplied.
  void (*prepare)(const Product& product, int row, const float* x);
  void (*multiply)(const Product& product, Range panels);

  void (*append)(const KvPool& pool, const KvPool::Entry& entry);
  void (*attend)(const Queries& queries);
  void (*add_gradients)(const GradientPass& pass, GradientTile& tile);

  // `state` is Sᵀ, [value_size, key_size].
  void (*apply_delta_rule)(Panels<float> state, int value_size, std::span<DeltaRow> rows);

  Peak (*find_peak)(std::span<const float> scores);
  // The first index from `begin` on with a value of at least `floor`, or else the size.
  size_t (*find_at_least)(std::span<const float> values, size_t begin, float floor);
  // Σ exp(score - peak)
  double (*sum_exponentials)(std::span<const float> scores, float peak);
  // Gives each token's unnormalised probability before it is cut to an integer, or 0, and the sum
  // of those integers.
  uint64_t (*fill_masses)(const Candidates& candidates, float* masses);
  float (*cutoff)(std::span<Candidate> candidates, uint64_t limit);
  // The Gumbel-max draw among those whose tempered score is at least `lowest_tempered`.
  int32_t (*gumbel_max)(const Candidates& candidates, float lowest_tempered, uint64_t key);
};

// Plain loops in double precision: the specification.
extern const Kernels kReferenceKernels;

// Those of simd/ that this processor runs, the fastest first. The portable ones always do.
std::vector<const Kernels*> supported_kernels();

// The fastest, or those that WARPFUSE_CPU_KERNELS names. Throws std::invalid_argument.
const Kernels& chosen_kernels();

}  // namespace warpfuse::cpu
