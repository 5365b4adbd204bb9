// One CTA per multiprocessor, each of 8 worker warps, a loader warp and a courier warp.
#include "cuda/decode/decode.h"

#include <algorithm>
#include <cstdlib>

#include "cuda/decode/linear.cuh"
#include "cuda/decode/loader.cuh"
#include "cuda/handles.h"
#include "cuda/stages/embed.cuh"
#include "cuda/stages/norm_heads.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = kWorkerThreads + 2 * 32;
constexpr int kSlotsInFlight = 4;

template <class T>
__device__ __forceinline__ void run_embed(Worker& worker, const EmbedOp& op) {
  for (int row = worker.turn.rank; row < worker.row_count; row += worker.turn.ctas) {
    embed_row<T>(op, worker.space, worker.shared.rows[row], threadIdx.x, kWorkerThreads);
  }
}

template <class T>
__device__ __forceinline__ void run_norm_heads(Worker& worker, const NormHeadsOp& op) {
  const int heads = worker.space.all_heads();
  worker.grid.wait();
  for (int item = Worker::warp() * worker.turn.ctas + worker.turn.rank;
       item < worker.row_count * heads; item += kWorkerWarps * worker.turn.ctas) {
    norm_head<T>(op, worker.space, item / heads, worker.shared.rows[item / heads], item % heads);
  }
}

// Starts copying an op to shared memory, where reading it costs no time.
__device__ __forceinline__ void request_op(const DecodeArguments& arguments, DecodeShared& shared,
                                           int index) {
  if (threadIdx.x < sizeof(Op) / 16 && index < arguments.op_count) {
    ptx::copy_16(ptx::shared_address(shared.ops + index % 2) + threadIdx.x * 16,
                 reinterpret_cast<const uint4*>(arguments.ops + index) + threadIdx.x);
  }
  ptx::commit_copies();
}

template <class T, int kSlabs, int kBands>
__device__ __forceinline__ void run_worker(const DecodeArguments& arguments, DecodeShared& shared) {
  Worker worker{
      .space = arguments.space,
      .shared = shared,
      .row_count = arguments.row_count,
      .ring = RingReader(shared, arguments.ring_slots, arguments.spin_limit),
  };
  STAMP_EDGE(0);
  request_op(arguments, shared, 0);
  ptx::wait_copies<0>();
  WorkerBarrier::sync();
  for (int index = 0; index < arguments.op_count; ++index) {
    if (index > 0) worker.grid.arrive();
#ifdef TIMELINE
    worker.op_index = index;
#endif
    STAMP(worker, 0);
    request_op(arguments, shared, index + 1);
    const Op& op = shared.ops[index % 2];
    worker.turn = Turn::of(blockIdx.x, gridDim.x, op.first_cta);
    if (op.kind == OpKind::kLinear) {
      run_linear<T, kSlabs, kBands>(worker, op.linear);
    } else if (op.kind == OpKind::kAttention) {
      run_attention<T, kSlabs>(worker, op.attention);
    } else if (op.kind == OpKind::kNormHeads) {
      run_norm_heads<T>(worker, op.norm_heads);
    } else {
      run_embed<T>(worker, op.embed);
    }
    ptx::wait_copies<0>();
    STAMP(worker, 4);
  }
  STAMP_EDGE(1);
  worker.grid.dismiss_courier(shared);
}

template <class T, int kSlabs, int kBands>
__global__ void __launch_bounds__(kThreads, 1)
    decode(const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ DecodeShared shared_memory[];
  DecodeShared& shared = shared_memory[0];
  initialise_ring(shared);
  if (threadIdx.x < arguments.row_count) shared.rows[threadIdx.x] = arguments.rows[threadIdx.x];
  if (threadIdx.x == 0) shared.finished = false;
  __syncthreads();

  if (Worker::warp() < kWorkerWarps) {
    run_worker<T, kSlabs, kBands>(arguments, shared);
  } else if (Worker::warp() == kWorkerWarps) {
    run_loader(arguments, shared);
  } else {
    run_courier(arguments, shared);
  }
}

template <int kBands>
const void* choose_kernel(DType precision, int slabs, size_t shared_bytes) {
  const void* kernel = nullptr;
#ifdef ONLY_BF16
  [&]<class T = __nv_bfloat16>() {
    kernel = reinterpret_cast<const void*>(slabs == 1 ? decode<T, 1, ONLY_BF16 == 1 ? 1 : kBands> : decode<T, 2, ONLY_BF16 == 1 ? 1 : kBands>);
  }();
#else
  with_16_bit_type(precision, [&]<class T>() {
    kernel = reinterpret_cast<const void*>(slabs == 1 ? decode<T, 1, kBands> : decode<T, 2, kBands>);
  });
#endif
  allow_shared_memory(kernel, shared_bytes);
  return kernel;
}

}  // namespace

DecodeKernel::DecodeKernel(DType precision, const CacheLayout& cache, int ctas, size_t shared_bytes)
    : narrow_(choose_kernel<1>(precision, cache.slabs, shared_bytes)),
      wide_(choose_kernel<kPassRows / kBandRows>(precision, cache.slabs, shared_bytes)),
      ctas_(ctas),
      ring_slots_(std::min<int>(kMaxRingSlots, (shared_bytes - sizeof(DecodeShared)) / kSlotBytes)) {}

void DecodeKernel::launch(DecodeArguments& arguments, cudaStream_t stream) const {
  arguments.ring_slots = ring_slots_;
  arguments.slots_in_flight = std::min(ring_slots_, kSlotsInFlight);
  if (const char* v = getenv("X_FLIGHT")) arguments.slots_in_flight = atoi(v);
  using L = cudaError_t (*)(const void*, dim3, dim3, void**, size_t, cudaStream_t);
  void* parameters[] = {&arguments};
  check((getenv("X_PLAIN") ? (L)cudaLaunchKernel : (L)cudaLaunchCooperativeKernel)(arguments.row_count <= kBandRows ? narrow_ : wide_, ctas_,
                                    kThreads, parameters,
                                    sizeof(DecodeShared) + ring_slots_ * kSlotBytes, stream),
        "launching the decode kernel");
}

}  // namespace warpfuse::cuda
