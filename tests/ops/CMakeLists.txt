warpfuse_test(ops SOURCES ops_test.cpp USES ops)
