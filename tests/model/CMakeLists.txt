warpfuse_test(model SOURCES cache_groups_test.cpp cache_scales_test.cpp column_weights_test.cpp dataflow_test.cpp fp16_range_test.cpp plan_test.cpp recipe_test.cpp USES model test_support)
