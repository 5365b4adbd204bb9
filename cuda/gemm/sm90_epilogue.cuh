// A Linear's epilogue, for a warpgroup's 32 pairs of outputs by many rows.
//
// A warp's accumulators cover many rows of few outputs, and memory serves such scattered pieces
// slowly. So they pass through a staging buffer in shared memory, and leave it a row at a time.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/gemm/sm90_tile.cuh"

namespace warpfuse::cuda {

// A warpgroup's, in units of 16 bytes.
struct EpilogueStaging {
  float4 units[1024];
};

template <class T, int kRows>
class GemmEpilogue {
  using Sums = float[kRows / 2];

 public:
  __device__ __forceinline__ GemmEpilogue(const GemmArguments& arguments, WorkTile tile,
                                          EpilogueStaging* staging)
      : arguments_(arguments),
        op_(arguments.op),
        staging_(staging[group_].units),
        first_pair_(tile.first_tile * kTilePairs + group_ * kPairs),
        first_row_(tile.first_row),
        end_row_(min(tile.first_row + kRows, arguments.pass.row_count)) {}

  __device__ __forceinline__ void run(const Sums& sums) const {
    if (first_pair_ >= op_.pairs()) return;
    with_epilogue(op_.epilogue, [&]<Epilogue kKind>() WARPFUSE_INLINE {
      using enum Epilogue;
      if constexpr (kKind == kAddResidual) {
        add_to_residual(sums);
      } else if constexpr (kKind == kAppendToCache) {
        append_heads(sums);
      } else if constexpr (kKind == kStore) {
        finish_rows<kKind>(sums, {});
      } else if constexpr (kKind == kStoreOperand) {
        store_rounded(sums);
      } else if constexpr (kKind == kActivateTimes) {
        // Too rare to be compiled for each activation.
        finish_rows<kKind>(sums, op_.activation);
      } else {
        static_assert(kKind == kActivate || kKind == kActivateGated);
        with_activation(op_.activation, [&]<Activation kActivation>() WARPFUSE_INLINE {
          if constexpr (kKind == kActivateGated) {
            finish_gated<kActivation>(sums);
          } else {
            finish_rows<kKind>(sums, kActivation);
          }
        });
      }
    });
  }

  // As Epilogue::kStoreOperand, without the code for any other.
  __device__ __forceinline__ void store(const Sums& sums) const {
    if (first_pair_ < op_.pairs()) store_rounded(sums);
  }

 private:
  static constexpr int kWarps = ptx::kWarpgroupThreads / 32;
  static constexpr int kPairs = kWarps * kTilePairs;
  static constexpr int kStagedRows = 64;  // of sums
  static constexpr int kWarpRows = kStagedRows / kWarps;

  struct Nothing {
    __device__ __forceinline__ void operator()(int /*first_row*/, const auto& /*fetched*/) const {}
  };

  __device__ __forceinline__ static int own_warp() { return warp_index() % kWarps; }
  __device__ __forceinline__ static int held_pair() {
    return own_warp() * kTilePairs + lane_index() / 4;
  }

  // Of the pair that the lane finishes, among those of all rows.
  __device__ __forceinline__ size_t own_place(int row) const {
    return widening_multiply(row, op_.pairs()) + (first_pair_ + lane_index());
  }

  __device__ __forceinline__ void sync() const {
    ptx::sync_barrier(1 + group_, ptx::kWarpgroupThreads);
  }

  // A pair's four sums for an even row and the next, as an accumulator has them. Swizzled across
  // the banks.
  __device__ __forceinline__ float4& sums_at(unsigned row, int pair) const {
    return staging_[row / 2 * kPairs + (pair ^ (row & 6))];
  }

  // A loop cannot index registers, so each round of rows has its own code.
  template <int kRound = kRows / kStagedRows - 1>
  __device__ __forceinline__ void put_in_staging(const Sums& sums, int round) const {
    if constexpr (kRound > 0) {
      if (round < kRound) return put_in_staging<kRound - 1>(sums, round);
    }
#pragma unroll
    for (int row = 0; row < kStagedRows; row += 8) {
      const float* four = sums + (kRound * kStagedRows + row) / 2;
      float4& unit = sums_at(row + lane_index() % 4 * 2, held_pair());
      ptx::store_shared(ptx::shared_address(&unit), float4{four[0], four[1], four[2], four[3]});
    }
  }

  // A lane takes one pair of kWarpRows rows at a time: `fetch(row)` for each of them, then
  // `finish(row, fetched, sums)` for each, and then `end(first_row, fetched)`. They get rows past
  // the end too, and should not branch, so that the rows overlap.
  template <class Fetch, class Finisher, class End = Nothing>
  __device__ __forceinline__ void for_each_row(const Sums& sums, Fetch fetch, Finisher finish,
                                               End end = {}) const {
#pragma unroll 1
    for (int round = 0; first_row_ + round * kStagedRows < end_row_; ++round) {
      // Stage a round of rows, and start their loads before the barrier
      const int start = first_row_ + round * kStagedRows + own_warp() * kWarpRows;
      sync();
      put_in_staging(sums, round);
      decltype(fetch(0)) fetched[kWarpRows];
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) fetched[i] = fetch(start + i);
      sync();

      // Read them back transposed, and finish them
      float4 fours[kWarpRows / 2];
#pragma unroll
      for (int i = 0; i < kWarpRows; i += 2)
        fours[i / 2] = sums_at(own_warp() * kWarpRows + i, lane_index());
#pragma unroll
      for (int i = 0; i < kWarpRows; i += 2) {
        finish(start + i, fetched[i], float2{fours[i / 2].x, fours[i / 2].z});
        finish(start + i + 1, fetched[i + 1], float2{fours[i / 2].y, fours[i / 2].w});
      }
      end(start, fetched);
    }
  }

  __device__ __forceinline__ PairEpilogue<T> epilogue_of(int pair, Epilogue kind,
                                                         Activation activation = {}) const {
    return {op_, first_pair_ + pair, kind, activation};
  }

  // The plain way, through PairEpilogue.
  template <Epilogue kKind>
  __device__ __forceinline__ void finish_rows(const Sums& sums, Activation activation) const {
    const PairEpilogue<T> epilogue = epilogue_of(lane_index(), kKind, activation);
    for_each_row(
        sums, [&](int row) { return PredicatedStore{{}, row < end_row_}; },
        [&](int row, PredicatedStore handoff, float2 pair) {
          if (reads_aux(kKind)) row = min(row, end_row_ - 1);
          epilogue.finish(epilogue.prepare(row, Row{}, handoff), pair, handoff);
        });
  }

  // Four rounded pairs of one row, swizzled across the banks.
  __device__ __forceinline__ float4& rounded_at(unsigned row, int quad) const {
    return staging_[row * (kPairs / 4) + (quad ^ (row & 6))];
  }

  // Rounded first, twice as many rows fit in the staging buffer, and they leave it 16 bytes at a
  // time.
  __device__ __forceinline__ void store_rounded(const Sums& sums) const {
    constexpr int kRoundRows = kRows < 2 * kStagedRows ? kRows : 2 * kStagedRows;
    const PairEpilogue<T> epilogue = epilogue_of(held_pair(), Epilogue::kStoreOperand);
    const int quad = lane_index() % 8;
#pragma unroll
    for (int start = 0; start < kRows; start += kRoundRows) {
      sync();
#pragma unroll
      for (int i = 0; i < kRoundRows / 4; ++i) {
        const float* pair = sums + start / 2 + i / 2 * 4 + i % 2;
        const float2 y = epilogue.biased({pair[0], pair[2]});
        const float4& unit = rounded_at(lane_index() % 4 * 2 + i % 2, held_pair() / 4);
        ptx::store_shared(
            ptx::shared_address(&unit + i / 2 * 8 * (kPairs / 4)) + held_pair() % 4 * 4,
            pack_pair<T>(y.x, y.y));
      }
      sync();
#pragma unroll
      for (int done = 0; done < kRoundRows; done += ptx::kWarpgroupThreads / 8) {
        const int staged = done + threadIdx.x % ptx::kWarpgroupThreads / 8;
        const int row = first_row_ + start + staged;
        Pair<T>* to =
            static_cast<Pair<T>*>(op_.output) + widening_multiply(row, op_.pairs()) + first_pair_;
        const float4 results = rounded_at(staged, quad);
        if (row < end_row_) __stcg(reinterpret_cast<float4*>(to) + quad, results);
      }
    }
  }

  __device__ __forceinline__ void add_to_residual(const Sums& sums) const {
    const PairEpilogue<T> epilogue = epilogue_of(lane_index(), Epilogue::kAddResidual);
    auto* output = static_cast<float2*>(op_.output);
    for_each_row(
        sums, [&](int row) { return __ldcg(op_.aux + own_place(min(row, end_row_ - 1))); },
        [&](int row, float2& x, float2 pair) {
          const float2 y = epilogue.biased(pair);
          x = {x.x + y.x, x.y + y.y};
          ptx::store_if(row < end_row_, output + own_place(row), x);
        },
        [&](int first_row, const float2(&x)[kWarpRows]) {
          if (arguments_.norm.next_gain != nullptr) start_norm(first_row, x);
        });
  }

  // The first half of a SplitNorm.
  __device__ __forceinline__ void start_norm(int first_row, const float2 (&x)[kWarpRows]) const {
    const SplitNorm& norm = arguments_.norm;
    const float2 gain = __ldg(reinterpret_cast<const float2*>(norm.next_gain) + own_place(0));
    float squares[kWarpRows];
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      ptx::store_if(first_row + i < end_row_,
                    static_cast<Pair<T>*>(norm.normed) + own_place(first_row + i),
                    make_pair<T>(x[i].x * gain.x, x[i].y * gain.y));
      squares[i] = fmaf(x[i].x, x[i].x, x[i].y * x[i].y);
    }
    const int part = first_pair_ / kPairs * SplitNorm::pitch(arguments_.pass);
    ptx::store_if(lane_index() % 2 == 0, norm.squares + part + first_row + lane_index() / 2,
                  sum_each_over_lanes(squares));
  }

  // Prefill's attention takes all keys and values from the cache, so they go only there.
  __device__ __forceinline__ void append_heads(const Sums& sums) const {
    const PairEpilogue<T> epilogue = epilogue_of(lane_index(), Epilogue::kAppendToCache);
    const CacheTarget& target = op_.target;
    const HeadPair<T>& head = epilogue.head_pair();
    const bool quantizes = target.layout.fp8 && head.is_cached();
    struct Fetched {  // smaller than a PairTarget, of which 16 would not fit in the registers
      float2 cos_sin;
      unsigned token;  // of the pool
    };
    const auto fetch = [&](int index) {
      const Row& row = arguments_.pass.rows[min(index, end_row_ - 1)];
      const unsigned position = row.position;
      const int page = target.tables.page(row.slot, position / kPageTokens);
      return Fetched{head.cos_sin(target, position), page * kPageTokens + position % kPageTokens};
    };
    for_each_row(sums, fetch, [&](int index, const Fetched& fetched, float2 pair) {
      const unsigned token = fetched.token;
      void* in_cache = head.place(target.layout, token / kPageTokens, token);
      void* in_output = static_cast<Pair<T>*>(op_.output) + own_place(index);
      void* to = head.is_cached() ? in_cache : in_output;
      const Pair<T> rotated = rotate<T>(epilogue.biased(pair), fetched.cos_sin);
      ptx::store_if(index < end_row_ && !quantizes, to, rotated);
      ptx::store_if(index < end_row_ && quantizes, to, quantize_e4m3x2<T>(rotated));
    });
  }

  // The results of one warp's tile for one row, swizzled across the banks.
  __device__ __forceinline__ float4& results_at(unsigned row, int warp) const {
    return staging_[row * kWarps + (warp ^ (row / 2 % kWarps))];
  }

  // Most of a model's outputs end here. Their results are a quarter the size of their sums, so
  // those are what is staged.
  template <Activation kActivation>
  __device__ __forceinline__ void finish_gated(const Sums& sums) const {
    const PairEpilogue<T> epilogue = epilogue_of(held_pair(), Epilogue::kActivateGated);
    const auto result = [&](int i) {
      const auto [gate, up] = epilogue.biased({sums[i], sums[i + 2]});
      return activate<T>(kActivation, gate) * up;
    };

    // Activate in the accumulators' own layout, and transpose with stmatrix
    sync();
#pragma unroll
    for (int row = 0; row < kRows; row += 32) {
      ptx::Fragment results;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        results.reg[i] = pack_pair<T>(result(row / 2 + 4 * i), result(row / 2 + 4 * i + 1));
      ptx::stmatrix_trans(ptx::shared_address(&results_at(row + lane_index(), own_warp())),
                          results);
    }
    sync();

    // Store 16 bytes a lane
    const int tile = lane_index() % kWarps;
    T* output = static_cast<T*>(op_.output) + first_pair_ + tile * kTilePairs;
#pragma unroll
    for (int done = 0; done < kRows; done += 32) {
      const int row = done + threadIdx.x % ptx::kWarpgroupThreads / kWarps;
      auto* to =
          reinterpret_cast<float4*>(output + widening_multiply(first_row_ + row, op_.pairs()));
      const float4 results = results_at(row, tile);
      if (first_row_ + row < end_row_) __stcg(to, results);
    }
  }

  const GemmArguments& arguments_;
  const LinearOp& op_;
  const int group_ = ptx::warpgroup_index();
  float4* const staging_;
  const int first_pair_;
  const int first_row_, end_row_;
};

}  // namespace warpfuse::cuda
