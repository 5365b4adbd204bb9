warpfuse_layer(checkpoint
  SOURCES
    adapter/adapted_tensors.cpp
    adapter/adapter.cpp
    adapter/adapter_file.cpp
    adapter/lora_config.cpp
    checkpoint.cpp
    config.cpp
    drafters/dflash.cpp
    drafters/drafters.cpp
    families/family.cpp
    families/gemma.cpp
    families/gemma3.cpp
    families/gemma4.cpp
    families/gemma4_moe.cpp
    families/gpt2.cpp
    families/gpt_oss.cpp
    families/granite.cpp
    families/granitemoe.cpp
    families/llama.cpp
    families/ministral3.cpp
    families/mistral.cpp
    families/mistral3.cpp
    families/mixtral.cpp
    families/mixture.cpp
    families/muse_glimmer.cpp
    families/phi3.cpp
    families/qwen2.cpp
    families/qwen3.cpp
    families/qwen3_5.cpp
    families/qwen3_5_moe.cpp
    families/qwen3_moe.cpp
    families/qwen3_next.cpp
    families/smollm3.cpp
    find_weights.cpp
    generation_config.cpp
    gguf/architectures/architecture.cpp
    gguf/architectures/gemma.cpp
    gguf/architectures/gpt2.cpp
    gguf/architectures/gpt_oss.cpp
    gguf/architectures/llama.cpp
    gguf/architectures/muse_glimmer.cpp
    gguf/architectures/phi3.cpp
    gguf/architectures/qwen.cpp
    gguf/architectures/qwen3_5.cpp
    gguf/architectures/rope.cpp
    gguf/file.cpp
    gguf/gguf.cpp
    gguf/names.cpp
    gguf/paths.cpp
    gguf/pipelines.cpp
    gguf/tensors.cpp
    gguf/tokens.cpp
    gguf/vocabulary.cpp
    module.cpp
    quantized/compressed_tensors.cpp
    quantized/declared_inputs.cpp
    quantized/fp8.cpp
    quantized/gptq_style.cpp
    quantized/input_order.cpp
    quantized/quantized_tensors.cpp
    quantized/scheme.cpp
    quantized/stored_module.cpp
    rope.cpp
    safetensors.cpp
    shapes.cpp
    stored_tensors.cpp
    tensor_source.cpp
  USES model text)

# Those read configs and names, and compile far faster like this.
target_compile_options(warpfuse_checkpoint PRIVATE -O1)

# These loop over every weight or token, so they keep the build's own optimisation.
add_library(warpfuse_checkpoint_loops OBJECT
  adapter/merge.cpp
  gguf/blocks.cpp
  gguf/column_runs.cpp
  gguf/value.cpp
  quantized/awq.cpp
  quantized/gptq.cpp
  quantized/grouped_codes.cpp
  quantized/mxfp4.cpp
  quantized/nvfp4.cpp
  quantized/row_major.cpp
  quantized/scales.cpp
  quantized/words.cpp
  random_tensors.cpp)
target_link_libraries(warpfuse_checkpoint_loops PRIVATE warpfuse_model warpfuse_text)
target_sources(warpfuse_checkpoint PRIVATE $<TARGET_OBJECTS:warpfuse_checkpoint_loops>)
if(WARPFUSE_SANITIZE AND NOT WARPFUSE_FUZZ)
  target_compile_options(warpfuse_checkpoint_loops PRIVATE -O0)
endif()

# A fused multiply-add would skip a rounding that transformers makes.
foreach(target warpfuse_checkpoint warpfuse_checkpoint_loops)
  target_compile_options(${target} PRIVATE -ffp-contract=off)
endforeach()
