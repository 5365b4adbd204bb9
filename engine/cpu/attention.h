// Cuts the Attention stage into tasks for the kernels, and merges their results.
#pragma once

#include <span>

#include "core/arena.h"
#include "core/thread_pool.h"
#include "cpu/kernels.h"

namespace warpfuse::cpu {

// One token of a batch.
struct Row {
  int32_t token;
  int position;
  const PageTable* tables;  // by cache group
  RowKind kind = RowKind::kPrompt;
  int segment_end = 0;  // a position, for Attention::block_size
};

// Room for what the splits of some generated rows give, in any layer.
WeightedSum* allocate_splits(const Plan& plan, int max_rows, Arena& arena);

struct AttentionStep {
  const Attention& stage;
  const KvPool& cache;
  const Kernels& kernels;
  ThreadPool& pool;
  WeightedSum* splits;

  void run(std::span<const Row> rows, Rows queries, Rows results) const;

 private:
  void run_prompt_rows(std::span<const Row> rows, Rows queries, Rows results) const;
  void run_generated_rows(std::span<const Row> rows, Rows queries, Rows results) const;
  void attend(std::span<const Query> queries, int kv_head, const int32_t* pages) const;
  void finish(std::span<const WeightedSum> parts, Rows queries, Rows results, int row,
              int head) const;
  const int32_t* pages_of(const Row& row) const { return row.tables[cache.group()].data(); }
  Range seen_by(const Row& row) const;
  int group() const { return stage.shape.group(); }
  const float* query_of(Rows queries, int row, int head) const;
  std::span<float> head_of(Rows heads, int row, int head) const;
};

}  // namespace warpfuse::cpu
