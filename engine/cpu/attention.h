// Cuts the Attention stage into tasks for the kernels, and merges their results.
#pragma once

#include <span>

#include "core/arena.h"
#include "core/thread_pool.h"
#include "cpu/kernels.h"
#include "cpu/row.h"

namespace warpfuse::cpu {

// Room for what the splits of some generated rows give.
WeightedSum* allocate_splits(const Dimensions& size, int max_rows, Arena& arena);

struct AttentionStep {
  const Attention& stage;
  const Dimensions& size;
  const KvPool& cache;
  const Kernels& kernels;
  ThreadPool& pool;
  WeightedSum* splits;

  // Replaces the query heads of each row by their results.
  void run(std::span<const Row> rows, Rows heads) const;

 private:
  void run_prompt_rows(std::span<const Row> rows, Rows heads) const;
  void run_generated_rows(std::span<const Row> rows, Rows heads) const;
  void attend(std::span<const Query> queries, int kv_head, const int32_t* pages) const;
  Range seen_by(const Row& row) const;
  int group() const { return size.heads / size.kv_heads; }
};

}  // namespace warpfuse::cpu
