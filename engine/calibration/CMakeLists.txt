warpfuse_layer(calibration SOURCES row_labels.cpp source_model.cpp sublayer.cpp USES checkpoint cpu)
target_compile_options(warpfuse_calibration PRIVATE -Os)  # the arithmetic is the CPU back end's
