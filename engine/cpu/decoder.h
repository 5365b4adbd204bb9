// Runs the stages from Embed to the head.
#pragma once

#include <functional>
#include <span>
#include <utility>

#include "core/arena.h"
#include "core/thread_pool.h"
#include "cpu/kernels.h"
#include "cpu/resident_plan.h"
#include "cpu/row.h"

namespace warpfuse::cpu {

// Rows of logits held at once.
inline constexpr int kMaxHeadRows = 32;

struct Activations {
  Activations(const ResidentPlan& plan, int max_rows, Arena& arena);

  // Of every row of the batch.
  Rows residual;
  Rows attention;  // the queries, until Attention replaces them with its results
  Rows hidden;

  // Of the rows in one pass over a matrix.
  Rows normed;
  Rows gathered;  // the inputs of a Linear that takes them in an order of its own
  std::byte* operands;
  Rows heads;  // queries, keys and values, before their norms and RoPE
  Rows logits;
  WeightedSum* splits;
};

class Decoder {
 public:
  Decoder(const ResidentPlan& plan, const KvPool& cache, const Activations& activations,
          const Kernels& kernels, ThreadPool& pool);

  // Only the `wanted` rows, in ascending order, go on beyond their last keys and values. They move
  // to the front, of `rows` too.
  void run_layers(std::span<Row> rows, std::span<const int> wanted);

  // The logits of at most kMaxHeadRows of the wanted rows.
  Rows run_head(Range rows);

  // For a caller that keeps the residual stream itself.
  void run_stage(const ResidentStage& stage, std::span<const Row> rows);

  // Sees the rows that each Linear of a layer has multiplied, after their norm.
  using Observer = std::function<void(const PackedLinear& stage, Rows inputs, int count)>;
  void observe(Observer observer) { observer_ = std::move(observer); }

 private:
  void embed(const Row& row, float* residual) const;
  void keep(std::span<Row> rows, std::span<const int> wanted);
  void run(const PackedLinear& stage, std::span<const Row> rows);
  void run(const Attention& stage, std::span<const Row> rows);

  // These take one pass's rows of the batch.
  Product product_of(const PackedLinear& stage, bool quantized, Range rows) const;
  void multiply(const PackedLinear& stage, bool quantized, Range rows);
  void append_to_cache(const AppendToCache& epilogue, std::span<const Row> rows, Rows queries);

  const ResidentPlan& plan_;
  const KvPool& cache_;
  const Activations& activations_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Observer observer_;
};

}  // namespace warpfuse::cpu
