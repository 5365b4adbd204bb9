// How a product divides the experts' lists among its CTAs. Only experts that have rows give work,
// and each warp finds its item from the lists' lengths alone, so that no kernel has to sort them.
#pragma once

#include <algorithm>

#include "cuda/common/pass.h"
#include "cuda/common/reduce.cuh"

namespace warpfuse::cuda {

// A CTA takes a tile of an expert for each of its warps that multiply.
inline constexpr int kItemTiles = 8;

// Some tiles of one expert, which may reach past its last, by some of its choices.
struct ExpertItem {
  int expert;
  int first_tile;
  int rows;
  const int* choices;  // [row]
};

// What the kernels are given.
struct ExpertProduct {
  ExpertsOp op;
  ExpertLists lists;
  float2* results;

  ExpertProduct(const PassContext& context, const ExpertsOp& op)
      : op(op), lists(context.expert_lists), results(context.expert_results) {}

  // The row of the operand that a choice multiplies.
  template <class T>
  __device__ __forceinline__ const T* input(int choice) const {
    const size_t row = op.gated ? op.chosen.divide(choice) : choice;
    return static_cast<const T*>(op.gated ? op.normed : op.input) + row * op.matrix.padded_inputs();
  }
};

// Items of up to kRows rows. Those of one expert follow each other, so they run at the same time
// and share its weights in L2. A whole warp makes and uses it.
template <int kRows>
class ExpertItems {
 public:
  // The most that any routing gives.
  static int most(const ExpertsOp& op, const Pass& pass) {
    const int choices = pass.row_count * op.chosen.value;
    const int used = std::min(op.experts, choices);
    return (used + (choices - used) / kRows) * ceil_div(op.matrix.tiles, kItemTiles);
  }

  // `counts` are the lists' lengths, or a copy of them.
  __device__ __forceinline__ ExpertItems(const ExpertProduct& product, const int* counts)
      : lists_(product.lists),
        counts_(counts),
        across_(ceil_div(product.op.matrix.tiles, kItemTiles)) {
    const auto* own = reinterpret_cast<const int4*>(counts + lane_index() * kLaneExperts);
#pragma unroll
    for (int i = 0; i < kLaneExperts / 4; ++i) {
      const auto [x, y, z, w] = own[i];
      end_ += row_tiles(x) + row_tiles(y) + row_tiles(z) + row_tiles(w);
    }
    end_ = inclusive_scan(end_);
  }

  __device__ __forceinline__ int count() const {
    return __shfl_sync(kAllLanes, end_, 31) * across_;
  }

  __device__ __forceinline__ ExpertItem operator[](unsigned index) const {
    // Find the lane that counted the item's row tile, and then spread its experts over the warp
    const int row_tile = index / across_;
    const auto first_past = [&](int end) {
      return __ffs(__ballot_sync(kAllLanes, row_tile < end)) - 1;
    };
    const int owner = first_past(end_);
    const int count =
        lane_index() < kLaneExperts ? counts_[owner * kLaneExperts + lane_index()] : 0;
    const int before = __shfl_sync(kAllLanes, end_, max(owner - 1, 0));
    const int end = (owner > 0 ? before : 0) + inclusive_scan(row_tiles(count));

    const int lane = first_past(end), expert = owner * kLaneExperts + lane;
    const int first = (row_tile - __shfl_sync(kAllLanes, end - row_tiles(count), lane)) * kRows;
    return {.expert = expert,
            .first_tile = static_cast<int>(index % across_ * kItemTiles),
            .rows = min(__shfl_sync(kAllLanes, count, lane) - first, kRows),
            .choices = lists_.choices + expert * lists_.capacity + first};
  }

 private:
  static constexpr int kLaneExperts = kMaxExperts / 32;

  __device__ __forceinline__ static int row_tiles(unsigned count) {
    return (count + kRows - 1) / kRows;
  }

  const ExpertLists& lists_;
  const int* const counts_;
  const unsigned across_;
  int end_ = 0;  // the row tiles of this lane's experts and of all before them
};

}  // namespace warpfuse::cuda
