// Gives a plan's tensors their places in device memory, in the forms that the kernels read.
#pragma once

#include <span>
#include <vector>

#include "core/arena.h"
#include "cuda/common/pass.h"
#include "cuda/runtime/uploader.h"

namespace warpfuse::cuda {

// The arena's memory starts as zeros. Without an uploader it is laid out but not filled.
class WeightPlacer {
 public:
  WeightPlacer(Arena& arena, Uploader* uploader, DType dtype)
      : arena_(arena), uploader_(uploader), dtype_(dtype) {}

  // `fill` gets zeros.
  template <class Value, class Fill>
  const Value* place(size_t count, Fill fill) {
    auto* placed = arena_.allocate<Value>(count);
    if (uploader_ != nullptr) {
      std::vector<Value> values(count);
      fill(std::span(values));
      uploader_->copy(placed, std::as_bytes(std::span(values)));
    }
    return placed;
  }

  EmbedOp embedding(const Embed& stage, int positions);

  // `orders` has one for each part. The result is the first of any experts.
  PackedMatrix matrix(const Linear& stage, const Encoding& encoding,
                      std::span<const RowOrder> orders);
  const float2* bias(const Linear& stage, std::span<const RowOrder> orders);

  // All but its buffers.
  ExpertsOp experts(const Linear& stage, std::span<const RowOrder> orders);
  RouteOp route(const Route& stage);

  const float* sinks(const Attention& stage);

  // With its columns in `order`, unless that is empty.
  NormWeights norm(const Norm& norm, std::span<const int32_t> order = {});
  HeadNorm head_norm(const Norm& norm, RowOrder order = {});

  GatherOp gather(const Linear& stage, ValueType input);

  // All but where its state and its buffers lie.
  RecurrenceOp recurrence(const DeltaRule& rule);

 private:
  PackedMatrix empty_matrix(int outputs, int inputs, WeightFormat format, int copies = 1);

  Arena& arena_;
  Uploader* uploader_;
  DType dtype_;
};

}  // namespace warpfuse::cuda
