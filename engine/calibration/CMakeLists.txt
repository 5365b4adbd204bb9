warpfuse_layer(calibration SOURCES row_labels.cpp source_model.cpp sublayer.cpp USES checkpoint cpu)
