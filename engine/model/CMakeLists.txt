warpfuse_layer(model SOURCES plan.cpp USES core)
