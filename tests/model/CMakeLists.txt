warpfuse_test(model SOURCES column_weights_test.cpp plan_test.cpp recipe_test.cpp USES model test_support)
