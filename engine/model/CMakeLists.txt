warpfuse_layer(model SOURCES plan.cpp recipe.cpp USES core quant)
