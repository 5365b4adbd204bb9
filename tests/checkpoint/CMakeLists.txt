warpfuse_test(checkpoint
  SOURCES
    config_test.cpp files_test.cpp limits_test.cpp model_folder.cpp quantized_errors_test.cpp
    quantized_inputs_test.cpp quantized_layouts_test.cpp shapes_test.cpp weights_test.cpp
  USES runtime test_support)
