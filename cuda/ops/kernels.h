// The launches that only the single operations need, and the choices among all launches.
#pragma once

#include <span>

#include "cuda/ops/device_matrix.h"

namespace warpfuse::cuda {

void launch_softmax(const OpsContext& context, const TensorView& x, ops::Target y);
void launch_normalize(const OpsContext& context, const Norm& norm, const TensorView& x,
                      ops::Target y);
void launch_activate(const OpsContext& context, Activation activation, const TensorView& x,
                     ops::Target y);

// to = from × factor, in any types. Heads that are longer in `to` end in zeros.
void launch_copy(const OpsContext& context, const ops::Heads& from, const ops::Heads& to,
                 float factor = 1);

// If `rows` is null, reads the first `count`.
void launch_read_rows(const OpsContext& context, const DeviceMatrix& matrix, const int64_t* rows,
                      int count, float* to);
void launch_read_codes(const OpsContext& context, const DeviceMatrix& matrix, CodedRows to);

// A whole LinearCall in one launch, for rows in 16 bits or in FP32. Any norm is an RMSNorm. They
// read the matrix once for every 32 or 64 rows.
void launch_few_rows(const OpsContext& context, const ops::LinearCall& call,
                     const DeviceMatrix& matrix);
void launch_fused_fp32(const OpsContext& context, const ops::LinearCall& call,
                       const DeviceMatrix& matrix);

// In true FP32, without a norm or an activation. Each tile shape gives the same bits.
struct MatmulTile {
  int rows, columns;
  void (*launch)(const OpsContext&, const ops::LinearCall&, const TensorView& weights);
};
std::span<const MatmulTile> matmul_tiles();  // the largest first

void run_matmul(const OpsContext& context, const ops::LinearCall& call, const TensorView& weights);
void run_linear(const OpsContext& context, const ops::LinearCall& call, const TensorView& weights);
void run_linear(const OpsContext& context, const ops::LinearCall& call, const DeviceMatrix& matrix);
void run_attention(const OpsContext& context, const ops::AttentionCall& call);
void run_attention_backward(const OpsContext& context, const ops::AttentionCall& call,
                            const ops::Gradients& gradients, const ops::Heads& deltas);

ops::StageTimes time_stages(OpsContext context, const TensorView& x,
                            std::span<const ops::GpuWeights* const> copies);

}  // namespace warpfuse::cuda
