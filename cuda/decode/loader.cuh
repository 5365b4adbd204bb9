// The loader warp. It streams all that its CTA will read, in order, and waits only for free
// buffers, so memory stays busy while the workers hand results from one op to the next.
#pragma once

#include "cuda/decode/ring.cuh"

namespace warpfuse::cuda {

// How a lone warp goes through the ops, at its own pace. Calls `visit(op, cta)`, with the next op
// already on its way into registers.
template <class Visitor>
__device__ __forceinline__ void for_each_op(const Op* ops, int count, Visitor visit) {
  Op next = ops[0];
#pragma unroll 1
  for (int index = 0; index < count; ++index) {
    const Op op = next;
    next = ops[min(index + 1, count - 1)];
    visit(op, CtaRank::of(blockIdx.x, gridDim.x, op.first_cta));
  }
}

// For one row: a tile at a time.
__device__ __forceinline__ void load_tiles(RingProducer& ring, const PackedMatrix& matrix,
                                           CtaRank cta) {
  const int tile_bytes = matrix.tile_bytes();
  const int buffer_bytes = buffer_bytes_for(matrix.layout);
  for (int tile = cta.rank; tile < matrix.tiles; tile += cta.ctas) {
#pragma unroll 1
    for (int done = 0; done < tile_bytes; done += buffer_bytes) {
      ring.push({matrix.tile(tile) + done, min(buffer_bytes, tile_bytes - done)});
    }
  }
}

// For a few rows: a slice of K of each of a group's tiles, and then the next slice.
__device__ __forceinline__ void load_slices(RingProducer& ring, const PackedMatrix& matrix,
                                            CtaRank cta, int input_iterations) {
  const int tile_bytes = matrix.tile_bytes();
  const int buffer_bytes = buffer_bytes_for(matrix.layout);
  const int slice_bytes =
      slice_iterations(matrix, input_iterations) * matrix.layout.bytes(kWorkerWarps);
  for (int first = cta.rank; first < matrix.tiles; first += kGroupTiles * cta.ctas) {
    const int end_tile = min(first + kGroupTiles * cta.ctas, matrix.tiles);
    for (int start = 0; start < tile_bytes; start += slice_bytes) {
      const int end = min(start + slice_bytes, tile_bytes);
      for (int tile = first; tile < end_tile; tile += cta.ctas) {
#pragma unroll 1
        for (int done = start; done < end; done += buffer_bytes)
          ring.push({matrix.tile(tile) + done, min(buffer_bytes, end - done)});
      }
    }
  }
}

// For a batch: a group of tiles at a time, with K outermost, so that they share the activations.
__device__ __forceinline__ void load_tile_groups(RingProducer& ring, const PackedMatrix& matrix,
                                                 CtaRank cta) {
  const int tile_bytes = matrix.tile_bytes();
  const int iteration_bytes = matrix.layout.bytes(kWorkerWarps);
  const int per_buffer = iterations_per_buffer(matrix.layout);
  for (int first = cta.rank; first < matrix.tiles; first += kGroupTiles * cta.ctas) {
    const int tiles = tiles_in_group(first, matrix, cta);
    for (int done = 0; done < tile_bytes; done += iteration_bytes) {
#pragma unroll 1
      for (int i = 0; i < tiles; i += per_buffer) {
        ring.push({.from = matrix.tile(first + i * cta.ctas) + done,
                   .bytes = min(iteration_bytes, tile_bytes - done),
                   .count = min(per_buffer, tiles - i),
                   .from_stride = cta.ctas * matrix.tile_bytes(),
                   .to_stride = iteration_bytes});
      }
    }
  }
}

// A head chunk of each page and then the next chunk, the keys before the values.
// The loader never waits for a result, so it leaves the tokens of this pass to the workers.
__device__ __forceinline__ void load_cache(RingProducer& ring, const AttentionOp& op,
                                           const Row& row, const AttentionItem& item) {
  const int element_bytes = op.layout.element_bytes(2);
  // Each lane looks up one page, so that the lookups overlap.
  const int lanes_index = min(item.first_page + lane_index(), item.last_page);
  const int lanes_page = op.tables.page(row.slot, lanes_index);
#pragma unroll 1
  for (int chunk = 0; chunk < 2 * op.layout.head_chunks; ++chunk) {
#pragma unroll 1
    for (int index = item.first_page; index <= item.last_page; ++index) {
      const int page = __shfl_sync(kAllLanes, lanes_page, index - item.first_page);
      const int tokens = min(max(row.first_fresh - index * kPageTokens, 0), kPageTokens);
      const size_t head = op.layout.head_start(page, item.kv_head, KeyOrValue::kKey);
      const size_t start = (head + chunk * kChunkElements) * element_bytes;
      ring.push({static_cast<const std::byte*>(op.cache) + start,
                 tokens * kBlockColumns * element_bytes});
    }
  }
}

// Each form of the kernel takes a matrix in an order of its own.
enum class Form { kOneRow, kFewRows, kBatch };

struct NoExperts {
  __device__ __forceinline__ void load(RingProducer&, const ExpertsOp&, CtaRank) const {
    __builtin_unreachable();
  }
};

template <Form kForm, class Experts = NoExperts>
__device__ __forceinline__ void run_loader(const DecodeArguments& arguments, Experts experts = {}) {
  // Two rows gain from a third copy in flight: they have more handoffs than one, but small ones
  const bool deeper =
      kForm == Form::kFewRows && arguments.row_count == 2 && arguments.ring.buffers > kHandoffDepth;
  RingProducer ring(arguments.ring, kHandoffDepth + (deeper ? 1 : 0));
  for_each_op(arguments.ops, arguments.op_count, [&](const Op& op, CtaRank cta) {
    ring.start_op();
    visit_op(
        op,
        Overloaded{[&](const LinearOp& linear) {
                     if constexpr (kForm == Form::kOneRow) load_tiles(ring, linear.matrix, cta);
                     if constexpr (kForm == Form::kFewRows)
                       load_slices(ring, linear.matrix, cta, arguments.input_iterations);
                     if constexpr (kForm == Form::kBatch)
                       load_tile_groups(ring, linear.matrix, cta);
                   },
                   [&](const AttentionOp& attention) {
                     const Row* rows = decode_shared().rows;
                     for_each_attention_item(attention, rows, arguments.row_count, cta,
                                             [&](const AttentionItem& item) {
                                               load_cache(ring, attention, rows[item.row], item);
                                             });
                   },
                   [&](const ExpertsOp& each) { experts.load(ring, each, cta); },
                   [](const RouteOp&) {}, [](const EmbedOp&) {}, [](const GatherOp&) {},
                   [](const AddNormOp&) {}, [](const NormHeadsOp&) {}, [](const RecurrenceOp&) {}});
  });
  ring.wait_until_in_flight(0);
}

}  // namespace warpfuse::cuda
