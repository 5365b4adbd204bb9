// The Recurrence stage. A task takes one value head of one sequence through its rows.
#pragma once

#include <span>

#include "core/thread_pool.h"
#include "cpu/kernels.h"
#include "cpu/page_pool.h"
#include "cpu/resident_plan.h"

namespace warpfuse::cpu {

// A block is the head's S and then its ring of inputs. Heads that share a key head each keep a copy
// of its inputs, so that no task depends on another.
size_t block_floats(const DeltaShape& shape);

struct RecurrenceStep {
  const PackedRecurrence& stage;
  const PagePool& pages;
  const Kernels& kernels;
  Rows channels, z, b, a, results;  // the rows of all segments in turn

  void run(std::span<const Segment> segments, ThreadPool& pool) const;
};

}  // namespace warpfuse::cpu
