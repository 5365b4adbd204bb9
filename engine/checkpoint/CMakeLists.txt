warpfuse_layer(checkpoint
  SOURCES
    checkpoint.cpp
    config.cpp
    families/family.cpp
    families/gemma.cpp
    families/gemma3.cpp
    families/gemma4.cpp
    families/gpt2.cpp
    families/granite.cpp
    families/llama.cpp
    families/ministral3.cpp
    families/mistral.cpp
    families/mistral3.cpp
    families/phi3.cpp
    families/qwen2.cpp
    families/qwen3.cpp
    families/qwen3_5.cpp
    families/smollm3.cpp
    find_weights.cpp
    generation_config.cpp
    module.cpp
    quantized/awq.cpp
    quantized/compressed_tensors.cpp
    quantized/declared_inputs.cpp
    quantized/fp8.cpp
    quantized/gptq.cpp
    quantized/gptq_style.cpp
    quantized/grouped_codes.cpp
    quantized/input_order.cpp
    quantized/quantized_tensors.cpp
    quantized/row_major.cpp
    quantized/scales.cpp
    quantized/scheme.cpp
    quantized/stored_module.cpp
    quantized/words.cpp
    random_tensors.cpp
    rope.cpp
    safetensors.cpp
    shapes.cpp
    stored_tensors.cpp
    tensor_source.cpp
  USES model)

# A fused multiply-add would skip a rounding that transformers makes.
target_compile_options(warpfuse_checkpoint PRIVATE -ffp-contract=off)
