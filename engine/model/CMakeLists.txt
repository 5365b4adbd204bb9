warpfuse_layer(model
  SOURCES cache_groups.cpp column_weights.cpp dataflow.cpp fp16_range.cpp plan.cpp recipe.cpp row_norms.cpp
  USES core quant)
