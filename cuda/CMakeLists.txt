if(NOT WARPFUSE_HAS_CUDA)
  warpfuse_layer(cuda SOURCES runtime/environment.cpp runtime/no_cuda.cpp USES model)
  warpfuse_layer(gpu_ops SOURCES ops/no_gpu.cpp USES cuda ops)
  return()
endif()

# A product is fused with a sum only where the source says fmaf, so every instantiation of a device
# function rounds alike.
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-Xcompiler=-Werror=switch>")

warpfuse_layer(cuda
  SOURCES
    attention/dequantize_cache.cu attention/fp32_attention.cu attention/sm80_attention.cu
    attention/sm90_attention.cu
    common/handles.cpp common/limits.cpp common/tensor_map.cpp common/trace.cpp
    decode/batch_experts.cu decode/decode.cpp decode/few_rows.cu decode/one_row.cu
    decode/one_row_experts.cu decode/sm80_batch.cu
    decode/sm90_attention.cu decode/sm90_linear.cu decode/sm90_split_k.cu
    experts/fp32_experts.cu experts/grouped_gemm.cu experts/routing.cu
    gemm/fp32_gemm.cu gemm/sm80_gemm.cu gemm/sm90_gemm.cu gemm/sm90_quantize.cu
    recurrence/recurrent.cu recurrence/sm80_chunked.cu
    runtime/backend.cpp runtime/cuda_device.cpp runtime/decoder.cpp runtime/environment.cpp
    runtime/growing_memory.cpp runtime/lowering.cpp runtime/pack.cu runtime/page_layout.cpp
    runtime/plan_runner.cpp runtime/prefill.cpp runtime/probe.cu
    runtime/resident_model.cpp runtime/row_kernels.cu runtime/scratch.cpp runtime/slots.cpp
    runtime/uploader.cpp runtime/weights.cpp runtime/wide_decode.cpp
    sampling/sampler.cu
  USES model
  LINKS CUDA::cudart_static)

warpfuse_layer(gpu_ops
  SOURCES
    attention/backward.cu attention/fp32_backward.cu gemm/sm90_fused_gemm.cu
    ops/attention.cpp ops/autotune.cpp ops/context.cpp ops/copies.cu ops/device_matrix.cpp
    ops/few_rows.cu ops/gpu.cpp ops/linear.cpp ops/matmul.cu ops/rows.cu ops/time_stages.cpp
  USES cuda ops)

foreach(layer warpfuse_cuda warpfuse_gpu_ops)
  get_target_property(kernels ${layer} SOURCES)
  list(FILTER kernels INCLUDE REGEX "\\.cu$")
  list(APPEND all_kernels ${kernels})
  # Optimised, the kernels take long enough each that they should compile side by side. Otherwise
  # half of the time goes to parsing the same headers, so they compile as one file.
  set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  if(CMAKE_UNITY_BUILD AND CMAKE_CUDA_FLAGS MATCHES "--Ofast-compile")
    set_source_files_properties(${kernels} PROPERTIES HEADER_FILE_ONLY ON)
    list(TRANSFORM kernels REPLACE ".+" "#include \"cuda/\\0\"\n")
    string(JOIN "" includes ${kernels})
    file(CONFIGURE OUTPUT ${layer}.cu CONTENT "${includes}")
    target_sources(${layer} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${layer}.cu)
  endif()
endforeach()

# Makes the target CHECK compile one file of kernels for sm_ARCHITECTURE, with any further flags.
function(warpfuse_check_kernel check kernel architecture)
  string(MAKE_C_IDENTIFIER check_${kernel}_${architecture} name)
  add_custom_target(${name}
    COMMAND ${CMAKE_CUDA_COMPILER} -ccbin ${CMAKE_CUDA_HOST_COMPILER} -std=c++20 -O3 -DNDEBUG -fmad=false
      -gencode=arch=compute_${architecture},code=sm_${architecture} ${ARGN}
      -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/engine -I${PROJECT_SOURCE_DIR}/include
      -cubin ${CMAKE_CURRENT_SOURCE_DIR}/${kernel} -o ${name}.cubin
    VERBATIM)
  add_dependencies(${check} ${name})
endfunction()

# check_spills_80 and its like fail if a decode kernel, optimised, spills registers on that target.
# They are no part of a build, since another compiler's spills should only cost speed.
set(decode_kernels ${all_kernels})
list(FILTER decode_kernels INCLUDE REGEX "^decode/")
foreach(architecture 80 86 89 90a 120)
  add_custom_target(check_spills_${architecture})
  foreach(kernel ${decode_kernels})
    warpfuse_check_kernel(check_spills_${architecture} ${kernel} ${architecture}
                          -Xptxas=--warn-on-spills,--warning-as-error)
  endforeach()
endforeach()

# check_sm90 also compiles each other file of kernels for sm_90a.
add_custom_target(check_sm90)
add_dependencies(check_sm90 check_spills_90a)
list(REMOVE_ITEM all_kernels ${decode_kernels})
separate_arguments(flags UNIX_COMMAND "${CMAKE_CUDA_FLAGS}")
foreach(kernel ${all_kernels})
  warpfuse_check_kernel(check_sm90 ${kernel} 90a ${flags})
endforeach()
