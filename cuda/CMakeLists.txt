warpfuse_layer(cuda SOURCES gpu_presence.cpp no_cuda.cpp USES model)
