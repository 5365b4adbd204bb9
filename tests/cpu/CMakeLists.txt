warpfuse_test(cpu SOURCES float64_model.cpp device_test.cpp kernels_test.cpp USES cpu test_support)
