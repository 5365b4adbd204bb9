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
  PackedMatrix tokens;                   // the head's matrix when the two are tied
  PackedMatrix positions;                // no rows if the model has none
  const float* column_scales = nullptr;  // of `tokens`, as in Encoding; null if it has none
};

// Its norms, those of the epilogue too, view aligned FP32 vectors.
struct PackedLinear {
  Input input = Input::kResidual;
  Norm prologue;
  bool gated = false;           // each panel then has half of its rows from either part
  PackedMatrix matrix;          // otherwise, the parts are stacked
  const float* bias = nullptr;  // for every row of its panels, with zeros for a part that has none
  Epilogue epilogue;
  std::span<const int32_t> input_order;  // as in Encoding
  RowQuantizer prompt_inputs;
  PackedMatrix prompt_matrix;  // what prompt rows multiply: `matrix`, or a second copy
};

using ResidentStage = std::variant<PackedLinear, Attention>;

struct ResidentPlan {
  Dimensions dimensions;
  std::vector<const float*> ropes;  // as model/rope_table.h fills them
  PackedEmbed embed;
  std::vector<ResidentStage> layers;  // the stages of all of them
  PackedLinear head;
};

// Without `pool`, only lays the tensors out, for an arena that counts.
ResidentPlan make_resident(const Plan& plan, const BackendConfig& config, Arena& arena,
                           ThreadPool* pool);

}  // namespace warpfuse::cpu
