// The second step of the chunked delta rule: the state's way through a sequence's chunks.
//
// The columns of a state do not affect each other, so a warp takes 16 of them. It works on the
// transposes of all matrices. Sᵀ and Uᵀ are then the MMAs' A operands, and go from accumulators to
// fragments without leaving the registers.
#pragma once

#include "cuda/common/ptx/copy.cuh"
#include "cuda/recurrence/chunk.cuh"

namespace warpfuse::cuda {

// A CTA takes a panel of a head's values. As many warps again only copy, since a warp that waits to
// issue a copy would leave its tensor core idle.
inline constexpr int kScanWorkers = 32 * kBlockColumns / kBlockRows;
inline constexpr int kScanThreads = 2 * kScanWorkers;
inline constexpr int kScanCtas = kDeltaSize / kBlockColumns;

template <class T>
class ChunkScan {
 public:
  // The queries are used first and only once, so they need no second buffer.
  struct Shared {
    struct alignas(kBlockRowBytes) Buffer {
      std::byte keys[2][kPanelBytes];
      std::byte values[kPanelBytes];
      std::byte triangles[2][kPanelBytes];
      Decays decays[kChunkTokens];
    } buffers[2];
    std::byte queries[2][kPanelBytes];
  };

  // `tile` is the first of its sequence.
  __device__ __forceinline__ ChunkScan(const ChunkArguments<T>& arguments, int tile, int head,
                                       int panel, Shared& shared)
      : arguments_(arguments),
        op_(arguments.op),
        first_(arguments.pass.rows[arguments.pass.tiles[tile].first_row]),
        rows_(first_.first_guess - first_.position),
        head_(head),
        panel_(panel),
        shared_(shared) {}

  __device__ __forceinline__ void produce() const {
    request_queries(0);
    request(0);
#pragma unroll 1
    for (int next = kChunkTokens; next - kChunkTokens < rows_; next += kChunkTokens) {
      ptx::cp_async_wait<0>();
      Barrier::sync();
      request(next);
      Barrier::sync();
      request_queries(next);
    }
  }

  __device__ __forceinline__ void consume() {
    StateBlock<T>& source = block(kSourceState);
    for_each_element([&](float& element, int key, int value) {
      element = first_.position > 0 ? source.state[key][value] : 0;
    });
    int snapshots[kMaxSnapshots];
#pragma unroll
    for (int i = 0; i < kMaxSnapshots; ++i)
      snapshots[i] = op_.tables.snapshot_position(first_.slot, i) - first_.position;

#pragma unroll 1
    for (int start = 0; start < rows_; start += kChunkTokens) {
      absorb(start);
      const int end = min(start + kChunkTokens, rows_);
      const int snapshot = end == snapshots[0] ? 0 : end == snapshots[1] ? 1 : -1;
      if (snapshot >= 0) save(block(kFirstSnapshot + snapshot), end);
    }
    save(block(kOwnState), rows_);
  }

 private:
  using Square = float[2][4];  // 16 by 16, as two accumulators
  using Barrier = ptx::NamedBarrier<0, kScanThreads>;
  static_assert(kMaxSnapshots == 2);

  __device__ __forceinline__ static int copier() { return threadIdx.x - kScanWorkers; }

  __device__ __forceinline__ StateBlock<T>& block(int copy) const {
    return op_.tables.block<T>(first_.slot, copy, op_.first_block + head_);
  }

  __device__ __forceinline__ typename Shared::Buffer& buffer(int start) const {
    return shared_.buffers[start / kChunkTokens % 2];
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_element(Visitor visit) {
    const int value = panel_ * kBlockColumns + warp_index() * kBlockRows + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kDeltaSteps * 8; ++i) {
      visit(state_[i / 8][i / 4 % 2][i % 4], i / 4 * 8 + lane_index() % 4 * 2 + i % 2,
            value + i / 2 % 2 * 8);
    }
  }

  // After `rows` of the sequence's rows.
  __device__ __forceinline__ void save(StateBlock<T>& to, int rows) {
    for_each_element([&](float element, int key, int value) { to.state[key][value] = element; });
    const int padded = 8 * threadIdx.x;
    if (panel_ > 0 || padded >= kHeadChannels) return;
#pragma unroll 1
    for (int offset = max(rows - (kConvolutionTaps - 1), -first_.position); offset < rows;
         ++offset) {
      reinterpret_cast<Octet<T>&>(to.inputs_at(first_.position + offset).channels[padded]) =
          OctetInputs<T>(op_, first_, head_, padded).at(offset);
    }
  }

  // `from` is at the chunk's first row. Rows past the end become zeros, which change nothing.
  __device__ __forceinline__ void request_panel(std::byte* panel, const T* from, unsigned pitch,
                                                int start) const {
    constexpr int kCopyRows = kScanWorkers / 8;
    const int row = copier() / 8, column = threadIdx.x % 8 * 8;
    const uint32_t to = ptx::shared_address(panel) + 2 * index_in_block(row, column);
#pragma unroll
    for (int done = 0; done < kChunkTokens; done += kCopyRows) {
      ptx::cp_async_16(to + done * kBlockRowBytes, from + ((row + done) * pitch + column),
                       start + row + done < rows_);
    }

    // The next chunk's rows start on their way to L2
    if (const int later = kChunkTokens + copier();
        copier() < kChunkTokens && start + later < rows_) {
      ptx::prefetch_to_l2(from + later * pitch);
    }
  }

  __device__ __forceinline__ void request_head(std::byte* to, int part, int panel,
                                               int start) const {
    request_panel(to,
                  arguments_.head_of(first_.residual + start, head_, part) + panel * kBlockColumns,
                  arguments_.head_pitch(), start);
  }

  __device__ __forceinline__ void request_queries(int start) const {
    if (start >= rows_) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) request_head(shared_.queries[i], 0, i, start);
    ptx::cp_async_commit();
  }

  __device__ __forceinline__ void request(int start) const {
    if (start >= rows_) return;
    auto& to = buffer(start);
    const size_t place = arguments_.place_of(first_.residual + start, head_);
    const int heads = op_.shape.value_heads;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      request_head(to.keys[i], 1, i, start);
      request_panel(to.triangles[i], arguments_.triangles + (2 * place + i) * kChunkTokens,
                    heads * 2 * kChunkTokens, start);
    }
    request_head(to.values, 2, panel_, start);
    const int row = copier() / 2;
    ptx::cp_async_4(ptx::shared_address(to.decays) + 4 * copier(),
                    &arguments_.decays[place + row * heads].from_start + threadIdx.x % 2,
                    start + row < rows_);
    ptx::cp_async_commit();
  }

  // `element(i)` is that of the accumulators, counted through both.
  template <class Element>
  __device__ __forceinline__ static ptx::Fragment fragment_of(Element element) {
    ptx::Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment.reg[i] = pack_pair<T>(element(2 * i), element(2 * i + 1));
    return fragment;
  }

  __device__ __forceinline__ static ptx::Fragment fragment_of_square(const Square& square) {
    return fragment_of([&](int i) { return square[i / 4][i % 4]; });
  }

  // sums += state × the transpose of a head's rows
  __device__ __forceinline__ static void add_state_times(Square (&sums)[kChunkBlocks],
                                                         const ptx::Fragment (&state)[kDeltaSteps],
                                                         const void* head) {
#pragma unroll
    for (int i = 0; i < kDeltaSteps * kChunkBlocks; ++i) {
      const int step = i / kChunkBlocks, block = i % kChunkBlocks;
      const uint32_t rows =
          ptx::shared_address(head) + step / kBlockSteps * kPanelBytes + block * kBlockBytes;
      ptx::mma<T>(sums[block], state[step], ptx::load_b_fragment(rows, step % kBlockSteps));
    }
  }

  // sums += rows × an upper triangle
  __device__ __forceinline__ static void add_times_triangle(
      Square (&sums)[kChunkBlocks], const ptx::Fragment (&rows)[kChunkBlocks],
      const void* triangle) {
#pragma unroll
    for (int i = 0; i < kChunkBlocks * kChunkBlocks; ++i) {
      const int from = i / kChunkBlocks, to = i % kChunkBlocks;
      if (to < from) continue;
      const uint32_t block = ptx::shared_address(triangle) + from * kBlockBytes;
      ptx::mma<T>(sums[to], rows[from], ptx::load_b_fragment_transposed(block, to));
    }
  }

  __device__ __forceinline__ void absorb(int start) {
    const auto& chunk = buffer(start);
    // Of the row that element i of a block's accumulators belongs to
    const auto decays = [&](int block, int i) {
      return chunk.decays[block * kBlockRows + i / 4 * 8 + lane_index() % 4 * 2 + i % 2];
    };
    ptx::Fragment state[kDeltaSteps];
#pragma unroll
    for (int step = 0; step < kDeltaSteps; ++step) state[step] = fragment_of_square(state_[step]);
    Barrier::sync();

    // Q S, and K S
    Square outputs[kChunkBlocks] = {};
    add_state_times(outputs, state, shared_.queries);
    Barrier::sync();
    Square recalled[kChunkBlocks] = {};
    add_state_times(recalled, state, chunk.keys);

    // U = W (V - decayed K S)
    ptx::Fragment operands[kChunkBlocks];
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      const auto values = ptx::load_b_fragment_transposed(
          ptx::shared_address(chunk.values) + block * kBlockBytes, warp_index());
      operands[block] = fragment_of([&](int i) {
        const float2 pair = unpack_pair<T>(values.reg[i / 4 + i / 2 % 2 * 2]);
        return fmaf(-decays(block, i).from_start, recalled[block][i / 4][i % 4],
                    i % 2 == 0 ? pair.x : pair.y);
      });
    }
    Square updates[kChunkBlocks] = {};
    add_times_triangle(updates, operands, chunk.triangles[0]);

    // O = decayed Q S + P U
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      operands[block] = fragment_of_square(updates[block]);
#pragma unroll
      for (int i = 0; i < 8; ++i) outputs[block][i / 4][i % 4] *= decays(block, i).from_start;
    }
    add_times_triangle(outputs, operands, chunk.triangles[1]);

    // S = decayed S + Kᵀ decayed U
    const float decay = chunk.decays[0].from_start * chunk.decays[0].to_end;
    for_each_element([&](float& element, int, int) { element *= decay; });
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      const auto decayed = fragment_of(
          [&](int i) { return updates[block][i / 4][i % 4] * decays(block, i).to_end; });
#pragma unroll
      for (int step = 0; step < kDeltaSteps; ++step) {
        const uint32_t keys =
            ptx::shared_address(chunk.keys[step / kBlockSteps]) + block * kBlockBytes;
        ptx::mma<T>(state_[step], decayed,
                    ptx::load_b_fragment_transposed(keys, step % kBlockSteps));
      }
    }
    store(outputs, start);
  }

  // The outputs replace the chunk's values.
  __device__ __forceinline__ void store(const Square (&outputs)[kChunkBlocks], int start) const {
    const int own_row = start + lane_index() / 4;
    T* to = arguments_.head_of(first_.residual + own_row, head_, 2) + panel_ * kBlockColumns +
            warp_index() * kBlockRows + lane_index() % 4 * 2;
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      const ptx::Fragment fragment = fragment_of_square(outputs[block]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = block * kBlockRows + i / 2 * 8;
        ptx::store_if(own_row + row < rows_, to + (row * arguments_.head_pitch() + i % 2 * 8),
                      ptx::movmatrix_trans(fragment.reg[i]));
      }
    }
  }

  const ChunkArguments<T>& arguments_;
  const RecurrenceOp& op_;
  const Row first_;
  const int rows_;  // of the segment, which has no guesses
  const int head_;
  const int panel_;
  Shared& shared_;
  Square state_[kDeltaSteps];  // the warp's columns by all key elements
};

}  // namespace warpfuse::cuda
