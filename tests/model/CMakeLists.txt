warpfuse_test(model SOURCES plan_test.cpp recipe_test.cpp USES model test_support)
