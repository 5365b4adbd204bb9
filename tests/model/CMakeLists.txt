warpfuse_test(model SOURCES test_plan.cpp USES model test_support)
