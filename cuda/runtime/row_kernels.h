// The ops that treat each row alone, as kernels of their own.
#pragma once

#include <span>

#include "cuda/experts/experts.h"

namespace warpfuse::cuda {

// Loads the kernels, which a step must not wait for.
void prepare_row_kernels(const PassContext& context);

// Launches these ops for visit_op(), in prefill and in wide decode.
struct RowOpLauncher {
  const PassContext& context;
  const Pass& pass;

  void operator()(const EmbedOp& op) const;
  void operator()(const GatherOp& op) const;
  void operator()(const AddNormOp& op) const;
  void operator()(const NormHeadsOp& op) const;
  void operator()(const RouteOp& op) const {
    launch_route(
        context, op,
        {reinterpret_cast<const float2*>(op.logits), nullptr, 1, pass.row_count, op.pitch / 2});
  }
};

void launch_norm(const PassContext& context, const LinearOp& op, const Pass& pass);

// Multiplies the results of prefill's attention by their output gates.
void launch_output_gates(const PassContext& context, const AttentionOp& op, const Pass& pass);

// As Sample::cap says. `count` is a multiple of 4.
void launch_cap_logits(const LaunchContext& context, float* logits, size_t count, float cap);

struct RowBuffer {
  void* data;
  size_t row_bytes;
};

struct RowCopy {
  int row, exchange_row;
  int slot;
};

// Between a plan's rows and the exchange, whose rows are as long.
struct RowTransfer {
  RowBuffer buffer;
  float* exchange;
  const int32_t* misses;  // that move a slot's exchange rows back; may be null
  bool imports;
};

// `copies` is pinned.
void launch_copy_rows(const LaunchContext& context, const RowTransfer& transfer,
                      std::span<const RowCopy> copies);

// Copies pinned rows to the GPU, as rolled_back() gives them.
void send_rows(const LaunchContext& context, Row* to, std::span<const Row> rows,
               const int32_t* misses);

// As Sample::logit_of says.
struct LogitMap {
  const float* logits;
  int pitch;
  const int32_t* logit_of;
  float* mapped;
  int mapped_pitch;
  int vocab_size;
};

void launch_map_logits(const LaunchContext& context, const LogitMap& map, int rows);

// Moves at most kDecodeRows rows to the front, in their order.
void launch_keep_rows(const PassContext& context, RowBuffer buffer, std::span<const Row> rows);

}  // namespace warpfuse::cuda
