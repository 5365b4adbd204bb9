// A plan whose tensors have been copied into an arena, in the forms that the kernels read.
#pragma once

#include <variant>
#include <vector>

#include "core/arena.h"
#include "core/thread_pool.h"
#include "cpu/packed_matrix.h"
#include "model/backend.h"

namespace warpfuse::cpu {

struct PackedEmbed {
  PackedMatrix tokens;
  PackedMatrix positions;                // no rows if the model has none
  const float* column_scales = nullptr;  // of `tokens`, as in Encoding; null if it has none
  ValueId output = 0;
  float scale = 1;
};

// As a Linear. All its norms view aligned FP32 vectors.
struct PackedLinear {
  ValueId input = 0;
  Norm prologue;
  PackedMatrix matrix;  // the parts are stacked, unless gated: then each has half of every panel
  const float* bias = nullptr;  // for every row of its panels, with zeros for a part that has none
  Epilogue epilogue = Epilogue::kStore;
  Activation activation = Activation::kSilu;
  std::optional<ValueId> aux;
  CacheWrite cache_write;
  PostNorm post_norm;
  ValueId output = 0;
  std::span<const int32_t> input_order;  // as in Encoding
  RowQuantizer prefill_quantizer;
  PackedMatrix prefill_matrix;  // what prompt rows multiply: `matrix`, or a second copy

  // With experts, `matrix` and `bias` are the first one's, and the others' follow.
  std::optional<ChosenExperts> experts;
  int expert_outputs = 0;         // after the epilogue
  size_t expert_bias_stride = 0;  // 0 if none has a bias
};

// As a Recurrence.
struct PackedRecurrence {
  DeltaShape shape;
  const float* taps = nullptr;         // [kConvolutionTaps, channels]
  const float* decay_rates = nullptr;  // exp(a_log)
  const float* dt_bias = nullptr;
  Norm query_norm, key_norm;  // step 2 of DeltaRule, as RMS norms
  Norm norm;
  Columns channels, z, b, a;
  int first_block = 0;
  ValueId output = 0;
};

using ResidentStage =
    std::variant<PackedEmbed, PackedLinear, Attention, PackedRecurrence, Route, Normalize>;

struct PackedRope {
  Rope rope;
  const float* table;  // as model/rope_table.h fills it
};

struct ResidentPlan {
  std::vector<PackedRope> ropes;
  std::vector<ResidentStage> stages;  // all but Sample, so the last is the head
};

// Without `pool`, only lays the tensors out, for an arena that counts. A drafter borrows from
// `model`.
ResidentPlan make_resident(const Plan& plan, const BackendConfig& config, Arena& arena,
                           ThreadPool* pool, const ResidentPlan* model = nullptr);

}  // namespace warpfuse::cpu
