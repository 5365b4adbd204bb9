// Making a Linear's 16-bit input from the last op's results.
//
// With a row or two, every CTA makes the whole input for itself in shared memory, which saves a
// barrier. Otherwise the CTAs share the work and meet once more. The arithmetic is the same.
#pragma once

#include "cuda/decode/attention.cuh"
#include "cuda/stages/norm.cuh"

namespace warpfuse::cuda {

// Joins the splits of one row's attention, in their order. One call covers kElements of the padded
// heads, and keeps several loads in flight for each thread.
template <class T, int kSlabs>
struct SplitMerge {
  static constexpr int kHeadSize = kSlabs * kBlockColumns;
  static constexpr int kQuads = 2;
  static constexpr int kSplitsAtOnce = 4;
  static constexpr int kElements = 4 * kQuads * kWorkerThreads;

  __device__ __forceinline__ static int calls_per_row(const Workspace& space) {
    return ceil_div(space.heads * kHeadSize, kElements);
  }

  __device__ __forceinline__ static void run(const Workspace& space, int row, SplitRange splits,
                                             int call, T* attended) {
    const int element = threadIdx.x * 4 % kHeadSize;
    const auto head_of = [&](int quad) {
      return (call * kElements + (quad * kWorkerThreads + threadIdx.x) * 4) / kHeadSize;
    };
    Part total[kQuads];
    for (int start = splits.first; start <= splits.last; start += kSplitsAtOnce) {
      Part parts[kQuads][kSplitsAtOnce];
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const size_t index = split_index(space, row, head_of(quad), start);
#pragma unroll
        for (int i = 0; i < kSplitsAtOnce; ++i) {
          if (head_of(quad) >= space.heads || start + i > splits.last) continue;
          parts[quad][i].sums = __ldcg(space.split_sums + index + i);
          parts[quad][i].output = __ldcg(
              reinterpret_cast<const float4*>(space.splits + (index + i) * kHeadSize + element));
        }
      }
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) total[quad].add(parts[quad]);
    }
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      if (head_of(quad) >= space.heads) break;
      const float scale = __fdividef(1, total[quad].sums.y);
      const float4 output = total[quad].output;
      T* to = attended + head_of(quad) * space.head_size + element;
      if (element < space.head_size) store_pair(to, output.x * scale, output.y * scale);
      if (element + 2 < space.head_size) store_pair(to + 2, output.z * scale, output.w * scale);
    }
  }

 private:
  struct Part {
    float2 sums = {kNoScore, 0};
    float4 output = {};

    __device__ __forceinline__ void add(const Part (&parts)[kSplitsAtOnce]) {
      float maximum = sums.x;
#pragma unroll
      for (const Part& part : parts) maximum = fmaxf(maximum, part.sums.x);
      const float decay = fast_exp2(sums.x - maximum);
      sums = {maximum, sums.y * decay};
      output = {output.x * decay, output.y * decay, output.z * decay, output.w * decay};
#pragma unroll
      for (const Part& part : parts) {
        const float weight = fast_exp2(part.sums.x - maximum);
        sums.y = fmaf(weight, part.sums.y, sums.y);
        output = {fmaf(weight, part.output.x, output.x), fmaf(weight, part.output.y, output.y),
                  fmaf(weight, part.output.z, output.z), fmaf(weight, part.output.w, output.w)};
      }
    }
  };
};

template <class T, int kSlabs>
class Prologue {
 public:
  __device__ __forceinline__ Prologue(Worker& worker, const LinearOp& op)
      : worker_(worker), op_(op) {}

  // Whether the input goes to shared memory, as rows of resident_pitch() elements. All CTAs agree.
  __device__ __forceinline__ bool resident() const {
    if (worker_.row_count > kMaxResidentRows) return false;
    if (worker_.row_count * resident_pitch() * sizeof(T) > kActivationBytes) return false;
    if (op_.input != Input::kAttention) return true;
    int splits = 0;
    for (int row = 0; row < worker_.row_count; ++row) splits += splits_of(row).count();
    return splits <= kMaxResidentSplits;
  }

  __device__ __forceinline__ int resident_pitch() const {
    return op_.matrix.padded_inputs() + kResidentRowPadding / sizeof(T);
  }

  __device__ __forceinline__ void run_resident() {
    T* rows = reinterpret_cast<T*>(worker_.shared.linear.activations);
    if (op_.input == Input::kResidual) {
      normalise(rows, resident_pitch(), {0, 1});
    } else if (op_.input == Input::kAttention) {
      zero_padding(rows);
      merge(rows, resident_pitch(), {0, 1});
    } else {
      copy(rows);
    }
    WorkerBarrier::sync();
  }

  // Leaves the input in Workspace::operand.
  __device__ __forceinline__ void run_across_grid() {
    if (op_.input != Input::kHidden) {
      T* rows = worker_.space.operand<T>(op_.input);
      if (op_.input == Input::kResidual) {
        normalise(rows, op_.matrix.padded_inputs(), worker_.turn);
      } else {
        merge(rows, op_.matrix.padded_inputs(), worker_.turn);
      }
      worker_.grid.arrive();
    }
    worker_.grid.wait();
  }

 private:
  static constexpr int kMaxResidentRows = 2;
  static constexpr int kMaxResidentSplits = 8;

  __device__ __forceinline__ SplitRange splits_of(int row) const {
    return SplitRange::of(worker_.shared.rows[row], op_.window);
  }

  __device__ __forceinline__ void normalise(T* rows, int pitch, Turn turn) {
    with_norm_width(worker_.space.hidden_pitch, [&]<int kQuads>() {
      const RowNorm<kQuads> norm(op_.norm, worker_.space);
      worker_.grid.wait();
      STAMP(worker_, 1);
      for (int row = turn.rank; row < worker_.row_count; row += turn.ctas) {
        if (row != turn.rank) WorkerBarrier::sync();
        norm.template apply<WorkerBarrier>(worker_.shared.rows[row], rows + row * pitch,
                                           worker_.shared.norm_sums);
      }
    });
  }

  __device__ __forceinline__ void merge(T* rows, int pitch, Turn turn) {
    using Merge = SplitMerge<T, kSlabs>;
    const int calls = Merge::calls_per_row(worker_.space);
    worker_.grid.wait();
    STAMP(worker_, 1);
    int call = turn.rank;
    for (int row = 0; row < worker_.row_count; ++row, call -= calls) {
      for (; call < calls; call += turn.ctas) {
        Merge::run(worker_.space, row, splits_of(row), call, rows + row * pitch);
      }
    }
  }

  __device__ __forceinline__ void zero_padding(T* rows) const {
    const int column = worker_.space.heads * worker_.space.head_size + threadIdx.x;
    if (column >= op_.matrix.padded_inputs()) return;
    for (int row = 0; row < worker_.row_count; ++row) rows[row * resident_pitch() + column] = T{};
  }

  __device__ __forceinline__ void copy(T* rows) {
    const int columns = op_.matrix.padded_inputs();
    const T* from = worker_.space.operand<T>(op_.input);
    worker_.grid.wait();
    STAMP(worker_, 1);
    for (int row = 0; row < worker_.row_count; ++row) {
      for (int column = threadIdx.x * 8; column < columns; column += kWorkerThreads * 8) {
        ptx::copy_16(ptx::shared_address(rows + row * resident_pitch() + column),
                     from + row * columns + column);
      }
    }
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  Worker& worker_;
  const LinearOp& op_;
};

}  // namespace warpfuse::cuda
