warpfuse_layer(calibration SOURCES source_model.cpp sublayer.cpp USES checkpoint cpu)
