// What a worker thread carries from op to op.
#pragma once

#include "cuda/decode/ring.cuh"

#ifndef STAMP
#define STAMP(worker, point)
#define STAMP_EDGE(i)
#endif

namespace warpfuse::cuda {

using WorkerBarrier = ptx::NamedBarrier<1, kWorkerThreads>;

struct WorkerBase {
  __device__ WorkerBase(const DecodeArguments& arguments, DecodeShared& shared, int row_count)
      : space(arguments.space),
        shared(shared),
        row_count(row_count),
        watchdog(arguments.spin_limit),
        ring(shared, arguments.ring, watchdog) {}

  const Workspace& space;
  DecodeShared& shared;
  const int row_count;
  Watchdog watchdog;
  RingReader ring;
  Turn turn;  // in the current op
#ifdef TIMELINE
  int op_index;
#endif
};

}  // namespace warpfuse::cuda
