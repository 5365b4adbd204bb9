// Runs the stages from Embed to the head.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "core/arena.h"
#include "core/thread_pool.h"
#include "cpu/kernels.h"
#include "cpu/resident_plan.h"

namespace warpfuse::cpu {

struct Row {
  int32_t token;
  int position;
  const int32_t* pages;
  RowKind kind = RowKind::kPrompt;  // matters only to a Linear whose prompt rows quantise inputs
};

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
  Rows products;
  Rows logits;
};

class Decoder {
 public:
  Decoder(const ResidentPlan& plan, const KvPool& cache, const Activations& activations,
          const Kernels& kernels, ThreadPool& pool);

  void run_layers(std::span<const Row> rows);

  // The parts of run_layers(), for a caller that keeps the residual stream itself.
  void embed(const Row& row, float* residual) const;
  void run_stage(const ResidentStage& stage, std::span<const Row> rows);

  // Sees the rows that each Linear of a layer is about to multiply, after their norm.
  using Observer = std::function<void(const PackedLinear& stage, Rows inputs, int count)>;
  void observe(Observer observer) { observer_ = std::move(observer); }

  // The logits of at most kMaxHeadRows of the latest rows, given by their indices.
  Rows run_head(std::span<const int> indices);

 private:
  void run(const PackedLinear& stage, std::span<const Row> rows);
  void run(const Attention& stage, std::span<const Row> rows);
  Rows gather(std::span<const int32_t> order, Rows x, int rows);
  void project(const PackedLinear& stage, bool quantized, Rows x, Rows y, int rows);

  // The epilogues, on the products of the batch's row `index`.
  void append_to_cache(const AppendToCache& epilogue, const Row& row, int index, float* products);
  void activate(const Activate& epilogue, bool gated, int index, float* products);
  void add_to_residual(int index, const float* products);

  const ResidentPlan& plan_;
  const KvPool& cache_;
  const Activations& activations_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Observer observer_;
};

}  // namespace warpfuse::cpu
