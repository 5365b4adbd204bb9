if(NOT WARPFUSE_HAS_CUDA)
  warpfuse_layer(cuda SOURCES environment.cpp no_cuda.cpp USES model)
  warpfuse_layer(gpu_ops SOURCES single/no_gpu.cpp USES cuda ops)
  return()
endif()

# The kernels take long enough each that they should compile side by side.
set(CMAKE_UNITY_BUILD OFF)

# A product is fused with a sum only where the source says fmaf, so every instantiation of a device
# function rounds alike.
add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>)

# A few spilled registers cost this kernel a tenth of its speed on small models.
set_source_files_properties(decode/solo/kernel.cu PROPERTIES COMPILE_OPTIONS -Xptxas=--warn-on-spills)

warpfuse_layer(cuda
  SOURCES
    backend.cpp cuda_device.cpp environment.cpp handles.cpp probe.cu slots.cpp trace.cpp
    attention/flash.cu
    decode/batch/kernel.cu decode/decode.cpp decode/solo/kernel.cu
    fp32/attention.cu fp32/linear.cu
    hopper/attention.cu hopper/gemm.cu hopper/quantize.cu hopper/tensor_map.cpp
    load/lowering.cpp load/pack.cu load/resident_model.cpp load/scratch.cpp load/uploader.cpp
    load/wiring.cpp
    prefill/gemm.cu prefill/prefill.cpp prefill/row_kernels.cu prefill/widen_cache.cu
    sampling/sampler.cu
  USES model
  LINKS CUDA::cudart_static)

warpfuse_layer(gpu_ops
  SOURCES
    attention/backward.cu fp32/attention_backward.cu
    single/attention.cpp single/autotune.cpp single/context.cpp single/copies.cu
    single/device_matrix.cpp single/few_fp32_rows.cu single/few_rows.cu single/gpu.cpp
    single/linear.cpp single/matmul.cu single/rows.cu single/time_stages.cpp
  USES cuda ops)
