warpfuse_test(checkpoint
  SOURCES config_test.cpp files_test.cpp model_folder.cpp weights_test.cpp
  USES checkpoint)
