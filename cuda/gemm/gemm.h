// A Linear for any number of rows, as one launch. Prefill and the single operations share these.
#pragma once

#include "cuda/common/pass.h"

namespace warpfuse::cuda {

// With mma.sync. Preparing loads the kernels, so that no step waits for that.
void prepare_sm80_gemm(const PassContext& context, const PackedMatrix& matrix);
void launch_sm80_gemm(const PassContext& context, const LinearOp& op, const Pass& pass);

// An RMSNorm commutes with the product, so it can be split between two GEMMs. The one that adds to
// the residual also writes it times the gain, with its sums of squares. The next scales its
// results.
struct SplitNorm {
  float* squares;          // [block of columns][row]
  const float* next_gain;  // if this GEMM starts one,
  void* normed;            // and the next one's operand
  bool finishes;

  WARPFUSE_HOST_DEVICE static int pitch(const Pass& pass) {
    return round_up(pass.row_count, kLargestGemmRows);
  }
};

// With wgmma, where the build has sm_90a and the GPU runs that.
bool has_sm90_kernels(cudaStream_t stream);
void prepare_sm90_gemm(const PassContext& context);
void launch_sm90_gemm(const PassContext& context, const PassOp& op, const Pass& pass,
                      const SplitNorm& norm = {});

// An RMSNorm that the GEMM runs itself. Its arrays have whole blocks, and are aligned to 16 bytes.
struct FusedNorm {
  const void* input;
  void* normed;  // which is the Linear's input
  const void* gain;
  DType dtype;  // of the gain
  float epsilon;
};

// That norm, the product and GELU with tanh, for a Linear without a bias.
void launch_sm90_fused_gemm(const PassContext& context, const LinearOp& op, const FusedNorm& norm,
                            int rows);

// Norms a Linear's inputs if it has a norm, and makes QuantizedRows of them. Only for that GEMM.
void prepare_sm90_quantize(const PassContext& context);
void launch_sm90_quantize(const PassContext& context, const PassOp& op, const Pass& pass);

// Without tensor cores.
void launch_fp32_gemm(const PassContext& context, const LinearOp& op, const Pass& pass);

}  // namespace warpfuse::cuda
