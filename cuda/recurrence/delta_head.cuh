// The recurrent form of the gated delta rule: one value head through a sequence's rows of a pass.
//
// The state stays in the registers of 256 threads. Warp w has its rows 16w to 16w + 15, and lane l
// its columns 4l to 4l + 3. A row's output needs only the old state, since
//     (decay S + k δᵀ)ᵀ q = decay Sᵀq + (k · q) δ,
// so one sweep gives Sᵀk and Sᵀq together, and the output is on its way before the state changes.
#pragma once

#include "cuda/common/reduce.cuh"
#include "cuda/recurrence/delta_shared.h"
#include "cuda/recurrence/head_inputs.cuh"

namespace warpfuse::cuda {

// Whether a row is its sequence's first in the pass.
__device__ __forceinline__ bool starts_run(const Row& row) {
  return row.position == row.first_fresh;
}

template <class T, class Barrier, class Handoff>
class DeltaHead {
 public:
  // Starts loading the state, which does not depend on the op before.
  __device__ __forceinline__ DeltaHead(const RecurrenceOp& op, int head, const Row& first,
                                       DeltaShared& shared, Handoff& handoff)
      : op_(op),
        head_(head),
        slot_(first.slot),
        shared_(shared),
        handoff_(handoff),
        own_(block(kOwnState)),
        position_(first.absorbed) {
    load_state(kTakesPrompts ? block(kSourceState) : own_);
  }

  // The run starts with `rows[index]`.
  __device__ __forceinline__ void run(const Row* rows, int index, int row_count) {
    const int start = rows[index].position, first_guess = rows[index].first_guess;
    int end = start + 1;
    while (index + end - start < row_count && !starts_run(rows[index + end - start])) ++end;

    handoff_.wait();
#pragma unroll 1
    while (position_ < end) {
      // Rows before the run's first were deferred or guessed right, and have had their outputs
      const int row = position_ < start ? -1 : index + position_ - start;
      load_weights();  // for each row, so that they hold no registers during step()
      const Inputs inputs = row < 0 ? replay() : receive(row);
      if (position_ >= first_guess) keep(inputs);
      share(inputs);
      step(row);
      if (++position_ == min(first_guess, end)) save(own_);
      if constexpr (kTakesPrompts) save_snapshots();
    }
  }

 private:
  static constexpr bool kTakesPrompts = std::is_same_v<T, float>;
  static constexpr int kWarpRows = kDeltaSize / kDeltaWarps;
  static constexpr int kHistory = kConvolutionTaps - 1;

  // A thread's share of a row: a pair of the channels, or in the last two warps of z.
  struct Inputs {
    Pair<T> pair;
    T b, a;  // in the last thread
  };

  __device__ __forceinline__ static int element() { return 2 * thread_index(); }
  __device__ __forceinline__ static bool convolves() { return element() < kHeadChannels; }
  __device__ __forceinline__ static bool has_scalars() {
    return thread_index() == kDeltaThreads - 1;
  }

  __device__ __forceinline__ StateBlock<T>& block(int copy) const {
    return op_.tables.block<T>(slot_, copy, op_.first_block + head_);
  }

  __device__ __forceinline__ static float4* state_row(StateBlock<T>& block, int row) {
    return reinterpret_cast<float4*>(block.state[warp_index() * kWarpRows + row]) + lane_index();
  }

  __device__ __forceinline__ static Pair<T>& kept_pair(StateBlock<T>& block, int position) {
    return reinterpret_cast<Pair<T>&>(block.inputs_at(position).channels[element()]);
  }

  __device__ __forceinline__ Channel channel() const {
    if (convolves()) return Channel::of(op_, head_, element());
    const int size = op_.shape.value_size, at = element() - kHeadChannels;
    return {head_ * size + at, at < size};
  }

  // The threads of z have the norm's gain in place of taps.
  __device__ __forceinline__ void load_weights() {
    const auto [index, exists] = channel();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      taps_[i] = {};
      if (exists && convolves()) taps_[i] = __ldg(op_.convolution + index + i);
      if (exists && !convolves()) taps_[i].x = __ldg(op_.norm.gain + element() - kHeadChannels + i);
    }
    decay_weights_ = op_.decay[head_];
  }

  __device__ __forceinline__ void load_state(StateBlock<T>& from) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      const int position = position_ - kHistory + i;
      history_[i] = convolves() && position >= 0 ? __ldcg(&kept_pair(from, position)) : Pair<T>{};
    }
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i)
      state_[i] = position_ > 0 ? __ldcs(state_row(from, i)) : float4{};
  }

  __device__ __forceinline__ void save(StateBlock<T>& to) const {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      const int position = position_ - kHistory + i;
      if (convolves() && position >= 0) __stcg(&kept_pair(to, position), history_[i]);
    }
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) __stcs(state_row(to, i), state_[i]);
  }

  __device__ __forceinline__ void save_snapshots() const {
#pragma unroll 1
    for (int i = 0; i < kMaxSnapshots; ++i) {
      if (op_.tables.snapshot_position(slot_, i) == position_) save(block(kFirstSnapshot + i));
    }
  }

  __device__ __forceinline__ Inputs receive(int row) const {
    const auto [index, exists] = channel();
    const InputColumns& columns = convolves() ? op_.channels : op_.z;
    const int b = op_.b.first + head_, a = op_.a.first + head_;
    Pair<T> pairs[3];
    handoff_.receive(pairs, [&](int i) {
      if (i == 0) return Source{columns.row<T>(row) + index, exists};
      return Source{(i == 1 ? op_.b : op_.a).row<T>(row) + head_ - (i == 1 ? b : a) % 2,
                    has_scalars()};
    });
    const auto half = [](Pair<T> pair, int column) {
      const auto [even, odd] = unpack_pair<T>(pair);
      return static_cast<T>(column % 2 == 0 ? even : odd);
    };
    return {pairs[0], half(pairs[1], b), half(pairs[2], a)};
  }

  __device__ __forceinline__ void keep(const Inputs& inputs) const {
    auto& kept = own_.inputs_at(position_);
    if (convolves()) kept_pair(own_, position_) = inputs.pair;
    if (has_scalars()) kept.b = inputs.b, kept.a = inputs.a;
  }

  __device__ __forceinline__ Inputs replay() const {
    const auto& kept = own_.inputs_at(position_);
    if (convolves()) return {kept_pair(own_, position_), {}, {}};
    return has_scalars() ? Inputs{{}, kept.b, kept.a} : Inputs{};
  }

  // Each thread finishes its own inputs, and all see them after the barrier.
  __device__ __forceinline__ void share(const Inputs& inputs) {
    const auto finish = [&](int i) {
      const auto input = [&](int j) {
        const float2 pair = unpack_pair<T>(j < kHistory ? history_[j] : inputs.pair);
        return i == 0 ? pair.x : pair.y;
      };
      if (convolves()) return convolve<T>(taps_[i], input);
      return taps_[i].x * gate_by_sigmoid<T>(input(kHistory), input(kHistory));
    };
    reinterpret_cast<float2*>(shared_.vectors)[thread_index()] = {finish(0), finish(1)};
    if (has_scalars()) {
      const StepSizes sizes = StepSizes::of(decay_weights_, inputs.b, inputs.a);
      shared_.decay = sizes.decay, shared_.beta = sizes.beta;
    }
#pragma unroll
    for (int j = 0; j < kHistory; ++j)
      history_[j] = j + 1 < kHistory ? history_[j + 1] : inputs.pair;
    Barrier::sync();
  }

  // Of the warp's rows of the state.
  __device__ __forceinline__ void load_elements(int vector, float (&to)[kWarpRows]) const {
#pragma unroll
    for (int i = 0; i < kWarpRows; i += 4) {
      const float4 four = shared_.vectors[vector][(warp_index() * kWarpRows + i) / 4];
      to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
  }

  // `row` is -1 if no output is wanted. The query and the key are not yet of unit length, and their
  // scales come in afterwards, so that finding those delays nothing.
  __device__ __forceinline__ void step(int row) {
    using enum DeltaShared::Vector;

    // The warp's share of Sᵀq and Sᵀk
    float key[kWarpRows];
#pragma unroll
    for (const int vector : {kQuery, kKey}) {
      load_elements(vector, key);
      float4 sums = {};
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) sums = multiply_add(key[i], state_[i], sums);
      shared_.sums[vector][warp_index()][lane_index()] = sums;
    }

    // All else that is read of this row's vectors, before the next row's replace them
    const auto own = [&](int vector) { return shared_.vectors[vector][lane_index()]; };
    const float4 q = own(kQuery), k = own(kKey), value = own(kValue), gate = own(kGate);
    const float decay = shared_.decay, beta = shared_.beta;
    const float query_scale = rsqrtf(sum_lanes(dot(q, q)) + kDeltaEpsilon) * op_.query_scale;
    const float key_scale = rsqrtf(sum_lanes(dot(k, k)) + kDeltaEpsilon);
    const float overlap = sum_lanes(dot(q, k));
    Barrier::sync();

    // δ, times the key's scale
    const auto total = [&](int vector) {
      float4 sums = shared_.sums[vector][0][lane_index()];
#pragma unroll
      for (int warp = 1; warp < kDeltaWarps; ++warp)
        sums = sums + shared_.sums[vector][warp][lane_index()];
      return sums;
    };
    const float4 delta = beta * key_scale * multiply_add(-decay * key_scale, total(kKey), value);

    if (row >= 0 && warp_index() == 0)
      send(row, query_scale * multiply_add(overlap, delta, decay * total(kQuery)), gate);
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) state_[i] = multiply_add(key[i], delta, decay * state_[i]);
  }

  // The gated norm. The last head also sends the row's padding.
  __device__ __forceinline__ void send(int row, float4 output, float4 gate) const {
    const int size = op_.shape.value_size, column = 4 * lane_index();
    const float scale =
        rsqrtf(fmaf(sum_lanes(dot(output, output)), op_.norm.inverse_size, op_.norm.epsilon));
    T* to = static_cast<T*>(op_.output) + widening_multiply(row, op_.output_pitch);
    if (column < size)
      handoff_.send(to + head_ * size + column, make_quad<T>(scale * output * gate));
    const int padding = (head_ + 1) * size + column;
    if (head_ + 1 == op_.shape.value_heads && padding < op_.output_pitch)
      handoff_.send(to + padding, Quad<T>{});
  }

  const RecurrenceOp& op_;
  const int head_;
  const int slot_;
  DeltaShared& shared_;
  Handoff& handoff_;
  StateBlock<T>& own_;
  int position_;  // of the next row
  float4 taps_[2];
  DecayWeights decay_weights_;
  Pair<T> history_[kHistory];  // the oldest first
  float4 state_[kWarpRows];
};

}  // namespace warpfuse::cuda
