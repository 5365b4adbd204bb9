warpfuse_test(cpu SOURCES float64_model.cpp test_device.cpp test_kernels.cpp USES cpu test_support)
