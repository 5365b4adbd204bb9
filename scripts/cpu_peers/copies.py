"""Converts a Hugging Face model to the files that llama.cpp and CTranslate2 read."""

import ctypes
import sys
from pathlib import Path
from typing import Any

GGUF_TYPES = ("F16", "Q8_0", "Q4_0")


def write_copies(model: Path, folder: Path) -> None:
    """Fills `folder` with TYPE.gguf for each of GGUF_TYPES, and the folder `ctranslate2`."""
    import llama_cpp
    from ctranslate2.converters import TransformersConverter

    llama_cpp._logger.set_verbose(False)
    source = folder / "F16.gguf"
    _write_gguf(model, source)
    for name in GGUF_TYPES[1:]:
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
        target = folder / f"{name}.gguf"
        if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
            sys.exit(f"llama.cpp could not write {target}")
    TransformersConverter(str(model)).convert(str(folder / "ctranslate2"), quantization="int8")


def _write_gguf(model: Path, target: Path) -> None:
    """Writes the weights with no tokenizer, since the benchmark passes token ids."""
    import gguf
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model)
    config = network.config
    if config.model_type not in ("gpt2", "llama"):
        sys.exit(f"only gpt2 and llama models are converted, and this is a {config.model_type}")
    writer = gguf.GGUFWriter(target, config.model_type)
    _describe(config, writer)

    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in network.named_parameters():
        values = parameter.detach().float()
        if name.startswith("transformer.h.") and values.ndim == 2:
            values = values.T  # GPT-2 stores its layers transposed
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, where transformers pairs the halves of a head.
            halves = values.reshape(-1, 2, config.head_dim // 2, values.shape[1])
            values = halves.transpose(1, 2).reshape(values.shape)
        if values.ndim == 2 and not name.endswith("wpe.weight"):
            values = values.half()
        known_as = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(known_as, values.contiguous().numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(config: Any, writer: Any) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
