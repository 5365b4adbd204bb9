// Wide decode's attention: the persistent kernel's two steps, as a kernel each.
#include "cuda/common/launch.cuh"
#include "cuda/decode/attention.cuh"
#include "cuda/decode/loader.cuh"
#include "cuda/decode/wide.h"

namespace warpfuse::cuda {
namespace {

constexpr int kWideAttentionThreads = kWorkerThreads + 32;  // and the loader
constexpr int kMergeThreads = 256;

struct Shared : DecodeShared {
  Row wide_rows[kWideRows];
};

constexpr int kRingOffset = round_up<int>(sizeof(Shared), kBlockRowBytes);
constexpr int kRingBuffers = 10;

constexpr size_t kSharedBytes = kRingOffset + kRingBuffers * kPlainBufferBytes;
static_assert(kRingBuffers <= kMaxRingBuffers && kSharedBytes <= 227 << 10);

struct WideWorker : WorkerBase {
  static constexpr int kMostFresh = 1;

  using WorkerBase::WorkerBase;

  KernelBoundary handoff;
};

template <class T, unsigned kFeatures>
__global__ void __launch_bounds__(kWideAttentionThreads, 1)
    attend(const __grid_constant__ AttentionOp op, const Pass pass) {
  if constexpr (kCompiledForSm90) {
    // Only a row's own token is left to the workers. The loader starts at once, unless it has to
    // read other rows of this pass
    Row* rows = static_cast<Shared&>(decode_shared()).wide_rows;
    bool follows_own_row = false;
    static_assert(kWideRows <= kWideAttentionThreads);
    if (threadIdx.x < pass.row_count) {
      Row& row = rows[threadIdx.x] = pass.rows[threadIdx.x];
      follows_own_row = row.first_fresh != row.position;
      row.first_fresh = max(row.first_fresh, row.position);
    }
    set_up_ring();
    const bool loads_fresh_tokens = __syncthreads_or(follows_own_row);
    launch_next_grid();

    const RingShape shape{kRingOffset, kRingBuffers, kPlainBufferBytes};
    const CtaRank cta = CtaRank::of(blockIdx.x, gridDim.x, 0);
    if (__shfl_sync(kAllLanes, warp_index(), 0) < kWorkerWarps) {
      WideWorker worker(shape, rows, pass.row_count);
      worker.cta = cta;
      wait_for_prior_grid();
      attend_to_splits<T, kFeatures>(worker, op);
    } else {
      if (loads_fresh_tokens) wait_for_prior_grid();
      RingProducer ring(shape, kRingBuffers, kRingBuffers);
      for_each_attention_item(op, rows, pass.row_count, cta, [&](const AttentionItem& item) {
        load_cache(ring, op, rows[item.row], item);
      });
      ring.wait_until_in_flight(0);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kMergeThreads)
    merge_all_splits(const __grid_constant__ AttentionOp op, const Pass pass) {
  if constexpr (kCompiledForSm90) {
    launch_next_grid();
    const unsigned item = blockIdx.x * kMergeThreads + threadIdx.x;
    const unsigned pairs = op.output_pitch / 2;
    const int index = item / pairs;
    if (index >= pass.row_count) return;
    const Row row = pass.rows[index];
    wait_for_prior_grid();
    KernelBoundary handoff;
    merge_splits<T, kDenseFeatures>(op, index, row, item % pairs, handoff);
  }
}

auto attention_kernel(DType dtype, const AttentionOp& op) {
  void (*kernel)(AttentionOp, Pass) = nullptr;
  const unsigned needed = features_of(op) & ~kSinks;  // only the merge sees those
  with_16_bit_type(dtype, [&]<class T>() {
    with_feature_set(needed, [&]<unsigned kFeatures>() { kernel = attend<T, kFeatures>; });
  });
  return kernel;
}

// Rows of equal length repeat a pattern of long and short work items. If its period shared a factor
// with the number of CTAs, some of those would get only long ones.
int count_ctas(int multiprocessors) {
  int ctas = multiprocessors;
  while (ctas > 1 && (ctas % 2 == 0 || ctas % 3 == 0)) --ctas;
  return ctas;
}

}  // namespace

void prepare_wide_attention(const PassContext& context, const AttentionOp& op) {
  allow_shared_memory(reinterpret_cast<const void*>(attention_kernel(context.dtype, op)),
                      kSharedBytes);
  with_16_bit_type(context.dtype, [&]<class T>() { load_kernel(merge_all_splits<T>); });
}

void launch_wide_attention(const PassContext& context, const AttentionOp& op, const Pass& pass) {
  launch_dependent(context, attention_kernel(context.dtype, op),
                   {count_ctas(context.multiprocessors), kWideAttentionThreads, kSharedBytes}, op,
                   pass);
  with_16_bit_type(context.dtype, [&]<class T>() {
    launch_dependent(context, merge_all_splits<T>,
                     {ceil_div(pass.row_count * op.output_pitch / 2, kMergeThreads), kMergeThreads},
                     op, pass);
  });
}

}  // namespace warpfuse::cuda
