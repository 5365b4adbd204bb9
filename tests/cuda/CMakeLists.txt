# The kernels' results are checked in tests/backend. These are the CUDA back end's own concerns.
if(NOT WARPFUSE_HAS_CUDA)
  return()
endif()

warpfuse_test(cuda
  SOURCES
    launch_test.cpp layout_test.cpp memory_test.cpp packed_matrix_test.cpp
    quantized_product_test.cpp row_count_test.cpp schedule_test.cpp state_writes_test.cpp
    stored_weights_test.cpp
  USES cuda test_support)

# memory_test.cpp counts calls to these.
foreach(function cudaMalloc cudaHostAlloc cudaFree cudaFreeHost)
  target_link_options(test_cuda PRIVATE LINKER:--wrap=${function})
endforeach()
