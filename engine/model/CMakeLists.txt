warpfuse_layer(model
  SOURCES
    activation_bounds.cpp cache_groups.cpp cache_scales.cpp column_weights.cpp dataflow.cpp decoder.cpp
    drafter_plans.cpp fp16_range.cpp plan.cpp recipe.cpp row_norms.cpp
  USES core quant)
