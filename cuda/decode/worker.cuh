// What a worker thread carries from op to op.
#pragma once

#include "cuda/decode/grid_barrier.cuh"
#include "cuda/decode/ring.cuh"

#ifndef STAMP
#define STAMP(worker, point)
#define STAMP_EDGE(i)
#endif

namespace warpfuse::cuda {

struct Worker {
  const Workspace& space;
  DecodeShared& shared;
  int row_count;
  RingReader ring;
  GridBarrier grid;
  Turn turn;  // in the current op
#ifdef TIMELINE
  int op_index;
#endif

  __device__ static int warp() { return threadIdx.x / 32; }
  __device__ static int lane() { return threadIdx.x % 32; }
};

}  // namespace warpfuse::cuda
