// The launches that only the single operations need, and the choices among all launches.
#pragma once

#include <span>

#include "cuda/single/device_matrix.h"

namespace warpfuse::cuda {

void launch_softmax(const SingleContext& context, const TensorView& x, ops::Target y);
void launch_normalize(const SingleContext& context, const Norm& norm, const TensorView& x,
                      ops::Target y);
void launch_activate(const SingleContext& context, Activation activation, const TensorView& x,
                     ops::Target y);

// to = from × factor, in any types. Lines that are longer in `to` end in zeros.
void launch_copy(const SingleContext& context, const ops::Heads& from, const ops::Heads& to,
                 float factor = 1);

// Null `rows` are the first ones.
void launch_read_rows(const SingleContext& context, const DeviceMatrix& matrix, const int64_t* rows,
                      int count, float* to);
void launch_read_codes(const SingleContext& context, const DeviceMatrix& matrix, CodedRows to);

// A whole LinearCall in one launch, for rows in 16 bits or in FP32. Any norm is an RMSNorm. They
// read the matrix once for every few rows.
void launch_few_rows(const SingleContext& context, const ops::LinearCall& call,
                     const DeviceMatrix& matrix);
void launch_few_fp32_rows(const SingleContext& context, const ops::LinearCall& call,
                          const DeviceMatrix& matrix);

// In true FP32, without a norm or an activation. Each tile shape gives the same bits.
struct MatmulTile {
  int rows, columns;
  void (*launch)(const SingleContext&, const ops::LinearCall&, const TensorView& weights);
};
std::span<const MatmulTile> matmul_tiles();  // the largest first

void run_matmul(const SingleContext& context, const ops::LinearCall& call,
                const TensorView& weights);
void run_linear(const SingleContext& context, const ops::LinearCall& call,
                const TensorView& weights);
void run_linear(const SingleContext& context, const ops::LinearCall& call,
                const DeviceMatrix& matrix);
void run_attention(const SingleContext& context, const ops::AttentionCall& call);
void run_attention_backward(const SingleContext& context, const ops::AttentionCall& call,
                            const ops::Gradients& gradients, const ops::Heads& deltas);

ops::StageTimes time_stages(SingleContext context, const TensorView& x,
                            std::span<const ops::GpuWeights* const> copies);

}  // namespace warpfuse::cuda
