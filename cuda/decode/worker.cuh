// What a worker thread carries from op to op.
#pragma once

#include "cuda/decode/ring.cuh"

namespace warpfuse::cuda {

using WorkerBarrier = ptx::NamedBarrier<1, kWorkerThreads>;

using WorkersAndHelper = ptx::NamedBarrier<2, kWorkerThreads + 32>;

struct WorkerBase {
  __device__ WorkerBase(const DecodeArguments& arguments, int row_count)
      : space(arguments.space), row_count(row_count), ring(arguments.ring) {}

  const Workspace& space;
  const int row_count;
  RingReader ring;
  Turn turn;  // in the current op
};

}  // namespace warpfuse::cuda
