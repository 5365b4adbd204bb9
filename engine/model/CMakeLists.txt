warpfuse_layer(model SOURCES column_weights.cpp plan.cpp recipe.cpp USES core quant)
