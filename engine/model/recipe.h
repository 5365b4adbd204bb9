// Which format each matrix of a plan gets.
#pragma once

#include <optional>

#include "model/backend.h"
#include "model/plan.h"

namespace warpfuse {

struct WeightRecipe {
  // Of the layers. Matrices that are stored in this type stay as they are, and so do all layers if
  // most are. Parts that are not quantizable stay too. Embeddings and a head that are not
  // quantised become INT8. kNone dequantises every matrix, and unset keeps every one as it is
  // stored.
  // Experts in floating point always take this type, and others only if it has fewer bits.
  std::optional<QuantType> type;
  std::optional<int> group_size;  // of layers that are quantised here: 32, 64 or 128
  // What prompt rows quantise their inputs to in the layers: kFp8, kInt8 or kNone. Unset, whatever
  // the checkpoint declares. If the layers have this type too, all of their matrices that cannot
  // take such inputs are quantised per channel. Otherwise those get a second copy.
  // The inputs of experts and routers stay exact.
  std::optional<QuantType> prefill_type = QuantType::kNone;
  // If set, stored codes are kept only in the formats that it holds.
  const Device* device = nullptr;
};

// Sets the encodings of a plan that make_plan() gave, and splits each Linear whose parts cannot
// share one. It reads no weights: model/column_weights.h completes them when it is time to load.
// Throws ModelError if experts are to be kept as they are stored, and cannot share an encoding.
void apply_recipe(const WeightRecipe& recipe, Plan& plan);

// That of most quantised weights in the layers: as stored, or once the recipe is applied.
WeightFormat stored_layer_format(const Plan& plan);
WeightFormat layer_format(const Plan& plan);

// What prompt rows quantise the inputs of most weights to, or kNone if they quantise none.
QuantType prefill_type(const Plan& plan);

// Scales included. `float_bits` is the width of matrices that are not quantised.
double bits_per_weight(WeightFormat format, int columns, int float_bits,
                       const Device* device = nullptr);
double bits_per_layer_weight(const Plan& plan, int float_bits, const Device* device = nullptr);

// As the options `precision` and `prefill` spell them.
std::string_view name_of_weights(const Plan& plan, DType dtype);
std::string_view name_of_prefill(const Plan& plan);

}  // namespace warpfuse
