warpfuse_test(core SOURCES test_dtype.cpp test_memory.cpp test_threads.cpp USES core test_support)
